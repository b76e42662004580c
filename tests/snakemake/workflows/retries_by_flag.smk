rule all:
    input: "second", "shadowed"

rule first:
    output: "first"
    group: "both"
    resources: tries=lambda wildcards, attempt: attempt
    shell: "echo {resources.tries} >{output}; [ {resources.tries} = 2 ]"

rule second:
    input: "first"
    output: "second"
    group: "both"
    resources: tries=lambda wildcards, attempt: attempt
    shell: "echo {resources.tries} >{output}"

rule shadowed:
    output: "shadowed"
    shadow: "minimal"
    resources: tries=lambda wildcards, attempt: attempt
    params: seen=lambda wildcards, resources: resources.tries
    shell: "echo {resources.tries} {params.seen} >{output}; [ {resources.tries} = 2 ]"
