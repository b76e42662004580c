version 1.0

# Splits each sample into its letters, and gathers the counts.
workflow count {
  input {
    Array[String] samples = ["liver", "lung", "skin"]
    String image = "ubuntu:24.04"
    # A sample of this name fails.
    String broken = ""
  }

  scatter (sample in samples) {
    call split { input: sample = sample, image = image, broken = broken }
  }

  call gather { input: parts = flatten(split.parts), notes = select_all(split.note), image = image }

  output {
    File table = gather.table
    Array[File] notes = select_all(split.note)
  }
}

task split {
  input {
    String sample
    String image
    String broken
  }

  command <<<
    set -eu
    if [ "~{sample}" = "~{broken}" ]; then echo "no reads for ~{sample}" >&2; exit 3; fi
    sleep 2
    for letter in $(echo "~{sample}" | fold -w1); do echo "$letter" >"~{sample}-$letter.part"; done
    if [ "~{sample}" = lung ]; then echo "low coverage" >note.txt; fi
  >>>

  output {
    Array[File] parts = glob("*.part")
    File? note = "note.txt"
  }

  runtime {
    docker: image
    cpu: 1
    memory: "256 MiB"
  }
}

task gather {
  input {
    Array[File] parts
    Array[File] notes
    String image
  }

  command <<<
    set -eu
    cat ~{sep=" " parts} ~{sep=" " notes} | LC_ALL=C sort | uniq -c >table.txt
  >>>

  output {
    File table = "table.txt"
  }

  runtime {
    docker: image
    cpu: 1
    memory: "256 MiB"
  }
}
