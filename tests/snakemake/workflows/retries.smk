rule all:
    input: "flaky", "plain", "measured", "run"

rule flaky:
    output: "flaky"
    retries: 1
    resources: size=lambda wildcards, attempt: attempt, tmpdir="scratch/space"
    params: first=lambda wildcards, resources: resources.size
    shell: "echo {resources.size} {params.first} $TMPDIR >>{output}; [ -d $TMPDIR ]; [ {resources.size} = 2 ]"

rule plain:
    output: "plain"
    retries: 1
    resources: size=lambda wildcards, attempt: attempt
    params: first=lambda wildcards, resources: resources.size
    shell: "echo {resources.size} {params.first} >{output}; [ {resources.size} = 2 ]"

use rule plain as measured with:
    output: "measured"
    benchmark: "measured.tsv"

rule run:
    output: "run"
    retries: 1
    resources: size=lambda wildcards, attempt: attempt
    params: first=lambda wildcards, resources: resources.size
    run: shell("echo {resources.size} {params.first} >{output}; [ {resources.size} = 2 ]")
