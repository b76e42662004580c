os.makedirs("mine", exist_ok=True)
os.environ["TMPDIR"] = os.path.abspath("mine")
SHOW = "case $TMPDIR in */mine) echo mine ;; *) echo not mine ;; esac >{output}"

rule all:
    input: "plain", "measured", "run"

rule plain:
    output: "plain"
    shell: SHOW

use rule plain as measured with:
    output: "measured"
    benchmark: "measured.tsv"

rule run:
    output: "run"
    run: shell(SHOW)
