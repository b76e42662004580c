"""Builds the requests that Nextflow would send, going by the source of nf-ga4gh 1.4. Nextflow itself never runs."""

# Like Nextflow's own wrapper, this one stages nothing, and keeps the streams and the exit code in files.
_WRAPPER = """\
#!/bin/bash
### ---
### name: '{name}'
### outputs:
{comments}### ...
set -eu
NXF_CHDIR=/work
trap 'code=$?; printf $code > .exitcode; exit $code' EXIT
cd "$NXF_CHDIR"
export PATH="$PATH:{bin_folder}"
(bash -ue .command.sh | tee .command.out; exit "${{PIPESTATUS[0]}}") 2>.command.err
"""


def nextflow_task(storage, url, image, name, script, inputs=(), outputs=(), is_typed=False):
    """`url` is the storage's, as Nextflow writes it. `inputs` are paths on the storage."""
    folder = f"nf/{name.split('(')[1].strip(')')}"
    # Nextflow mounts a script of `bin` at its URL's path, which on Google lacks the bucket.
    script_url = f"{url}/nf/tmp/bin/shout"
    bin_path = "/" + script_url.split("/", 3)[3] if "://" in url else script_url
    storage.write("nf/tmp/bin/shout", "#!/bin/sh\ntr a-z A-Z\n")
    (storage.folder / "nf/tmp/bin/shout").chmod(0o777)
    comments = "".join(f"### - '{output}'\n" for output in outputs)
    wrapper = _WRAPPER.format(name=name, comments=comments, bin_folder=bin_path.rpartition("/")[0])
    storage.write(f"{folder}/.command.run", wrapper)
    storage.write(f"{folder}/.command.sh", script)

    def as_output(pattern):
        if "*" in pattern or "?" in pattern:
            return {"path": f"/work/{pattern}", "path_prefix": "/work", "url": f"{url}/{folder}", "type": "FILE"}
        return {"path": f"/work/{pattern}", "url": f"{url}/{folder}/{pattern}", "type": "FILE"}

    staged = [f"{folder}/.command.sh", f"{folder}/.command.run", *inputs]
    listed = [".command.out", ".command.err", ".command.log", ".exitcode", *(() if is_typed else outputs)]
    command = ["bash", "-o", "pipefail", "-c", "bash /work/.command.run 2>&1 | tee /work/.command.log"]
    return {
        "name": name,
        "inputs": [
            *({"url": f"{url}/{path}", "path": f"/work/{path.rpartition('/')[2]}", "type": "FILE"} for path in staged),
            {"url": script_url, "path": bin_path, "type": "FILE"},
        ],
        "outputs": list(map(as_output, listed)),
        "resources": {"cpu_cores": 1, "ram_gb": 0.25},
        "executors": [{"image": image, "command": command, "workdir": "/work"}],
        "tags": {"poolkeeper.dev/run": "nf"},
    }
