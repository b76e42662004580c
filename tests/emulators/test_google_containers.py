"""What the emulator asks of a container engine, and what a VM keeps for its tasks."""

import stat

import pytest

from poolkeeper.backends.local.engine import ContainerError
from poolkeeper.google_key import key_credentials
from poolkeeper.sandbox.google import GoogleEmulator
from tests.emulators.google_support import Cloud, connect, exit_codes

OPEN = ["-o allow_other", "--file-mode=777", "--dir-mode 777"]
SHARE = {"nfs": {"server": "10.0.0.2", "remote_path": "/home"}, "mount_path": "/mnt/disks/home"}


class RecordingEngine:
    async def run(self, container, env, folder, host_root):
        if container.image == "missing":
            raise ContainerError("no such image")
        self.container, self.env = container, env
        self.mounts = {link.name: link.resolve() for link in host_root.glob("mnt/disks/*")}
        return 0


@pytest.fixture
def engine():
    return RecordingEngine()


@pytest.fixture
async def cloud(tmp_path, certificate, engine):
    async with (
        GoogleEmulator(tmp_path, certificate, 30_000, engine=engine) as emulator,
        connect(emulator, certificate, key_credentials(emulator.key_json)) as client,
    ):
        yield Cloud(emulator, certificate, client, tmp_path)


def bucket(*options, path="data/refs/"):
    return {"gcs": {"remote_path": path}, "mount_path": "/mnt/disks/refs", "mount_options": options}


def task(*volumes, **container):
    return {"runnables": [{"container": {"image_uri": "ubuntu"} | container}], "volumes": volumes}


async def test_a_container_gets_what_the_request_names(cloud, engine):
    fields = {"entrypoint": "sh", "commands": ["-c", "id"], "options": "--user 7 --label 'a b'"}
    await cloud.run(spec=task(bucket(), SHARE, volumes=["/mnt/disks/refs:/refs:rw"], **fields))
    options = ["--entrypoint", "sh", "--volume", "/mnt/disks/refs:/refs:rw", "--user", "7", "--label", "a b"]
    assert (engine.container.options, engine.container.arguments) == (options, ["-c", "id"])
    assert engine.mounts == {"refs": cloud.folder / "buckets/data/refs", "home": cloud.folder / "nfs/10.0.0.2/home"}
    assert (engine.env["BATCH_TASK_INDEX"], "TMPDIR" in engine.env) == ("0", False)


async def test_a_container_that_names_no_volume_gets_its_tasks(cloud, engine):
    await cloud.run(spec=task(bucket("-o ro"), SHARE))
    assert engine.container.options[1::2] == ["/mnt/disks/refs:/mnt/disks/refs:ro", "/mnt/disks/home:/mnt/disks/home"]


@pytest.mark.parametrize(
    ("options", "modes"),
    [([], (0o700, 0o644)), (OPEN[1:], (0o700, 0o777)), (OPEN[:1], (0o755, 0o644)), (OPEN, (0o777, 0o777))],
)
async def test_a_bucket_is_roots_alone_until_it_is_opened(cloud, options, modes):
    folder = cloud.folder / "buckets/data/refs"
    folder.mkdir(parents=True)
    (folder / "genome").touch()
    await cloud.run(spec=task(bucket(*options)))
    assert tuple(stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "genome")) == modes


async def test_a_buckets_name_stays_among_the_buckets(cloud, engine):
    await cloud.run(spec=task(bucket(path="../../up")))
    assert engine.mounts == {"refs": cloud.folder / "buckets/up"}


async def test_a_container_that_cannot_start_says_why(cloud):
    job = await cloud.run(spec=task(image_uri="missing"))
    assert (exit_codes((await cloud.tasks(job))[0]), cloud.output(name="stderr.txt")) == ([127], "no such image\n")


async def test_scripts_share_a_temporary_folder_that_goes_with_their_vm(cloud):
    await cloud.run('[ -d "$TMPDIR" ] && echo $TMPDIR', task_count=4, machine="n2-standard-4", task_count_per_node=2)
    folders = {cloud.output(index) for index in range(4)}
    assert all(folder.startswith(f"{cloud.folder}/vms/") for folder in folders)
    assert (len(folders), list((cloud.folder / "vms").iterdir())) == (2, [])
