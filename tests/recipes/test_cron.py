"""The crontab and nightly.sh, under the real cron daemon in a mount namespace of its own."""

import shutil
import time

from gpu_host import PATIENCE, RECIPES, eventually, need, need_namespaces

# Hides this machine's crontabs and /run, moves root's home, and installs gpulock and the crontab.
# The default lock folder is then the test host's.
PRIVATE_MACHINE = """
for folder in /run /var/spool/cron/crontabs /etc/cron.d; do mount -t tmpfs -o mode=755 none $folder; done
for file in crontab environment passwd; do mount --bind etc/$file /etc/$file; done
mkdir -p /run/lock/gpulock
mount --bind locks /run/lock/gpulock
mount --bind installed /usr/local/bin
crontab "$1"
exec cron -f
"""


def start_cron_just_before_two(host):
    """Starts cron in a time zone in which 02:00 is seconds away, and again if it starts too late for that."""
    for lead in (4, 15, 45):
        (host.root / "started").unlink(missing_ok=True)
        two = int(time.time()) + lead
        behind = time.strftime("%H:%M:%S", time.gmtime(two - 2 * 3600))
        unshare = ["unshare", "--mount", "--net", "sh", "-ec", PRIVATE_MACHINE, "sh", RECIPES / "crontab"]
        cron = host.spawn(*unshare, env={"TZ": f"LAB+{behind}"})
        eventually(lambda cron=cron: (host.root / "started").exists() or cron.poll() is not None, "cron starts")
        assert cron.poll() is None, "cron did not start"
        if time.time() < two - 2:
            return
        cron.kill()
        cron.wait()
        if (host.root / "retrain.log").exists():
            return  # It was in time after all.
    raise AssertionError("cron never started in time")


def test_one_nightly_job_skips_and_the_other_waits_for_a_login_shells_gpus(host):
    need("cron", "crontab")
    need_namespaces("--mount", "--net")
    login = host.occupy("--gpus", "all")
    etc, installed = host.root / "etc", host.root / "installed"
    etc.mkdir()
    installed.mkdir()
    (host.bin / "gpulock").rename(installed / "gpulock")
    host.env["PATH"] = f"{installed}:{host.env['PATH']}"
    shutil.copy(RECIPES / "nightly.sh", host.bin)
    for name in ("evaluate", "retrain"):
        (host.bin / name).write_text(f'#!/bin/sh\nexec "$HOME/bin/gpu-job" {name}\n')
        (host.bin / name).chmod(0o755)
    (etc / "crontab").write_text(f"@reboot root touch {host.root}/started\n")
    (etc / "crontab").chmod(0o644)
    (etc / "passwd").write_text(f"root:x:0:0::{host.root}:/bin/sh\n")
    # What the stand-ins need. GPULOCK_DIR is not among it.
    names = ("LD_LIBRARY_PATH", "GPULOCK_CONFIG", "TEST_DOOR")
    (etc / "environment").write_text("".join(f"{name}={host.env[name]}\n" for name in names))

    start_cron_just_before_two(host)
    log = host.root / "evaluate.log"
    eventually(lambda: log.exists() and "skipped" in log.read_text(), "the evaluation is skipped")
    assert f"pid {login.pid}" in log.read_text()
    host.wait_for_queue(1)
    (waiter,) = host.status()["queue"]
    assert (waiter["command"], waiter["note"], waiter["priority"]) == ("retrain", "nightly", -1)

    login.finish()
    job = host.job()
    assert (job.args, job.gpu, job.env["PATH"]) == (["retrain"], "0", "/usr/local/bin:/usr/bin:/bin")
    assert "GPULOCK_DIR" not in job.env
    assert host.states() == ["reserved", "free", "free", "free"]


def test_a_skipped_night_succeeds_and_a_failed_job_does_not(host):
    nightly = host.spawn(RECIPES / "nightly.sh", "0", "gpu-job")
    host.job().finish(3)
    assert nightly.wait(PATIENCE) == 3
    host.occupy("--gpus", "all")
    assert "skipped gpu-job: no GPU was free" in host.call(RECIPES / "nightly.sh", "0", "gpu-job")[0]
