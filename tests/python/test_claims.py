"""A claim that ends before its process does, as in a notebook."""

import os
import signal
import subprocess

import pytest
from gpu_host import PATIENCE, eventually, python

# Between two steps the test can act. Each step tells it the variables, and what the call returned or raised.
STEPS = """
import warnings

def step(call, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            answer = getattr(call(**options), "id", None)
        except gpulock.Error as error:
            answer = f"{type(error).__name__}: {error}"
    gpu_job.work(answer, *(str(warning.message) for warning in caught))
"""


def start(host, *steps, **options):
    host.spawn(*python(STEPS + "\n".join(steps)), **options)
    return host.job()


def after(host, step):
    step.finish()
    return host.job()


def held_by(host, step):
    return [held["id"] for held in host.status()["reservations"] if held["pid"] == step.pid]


@pytest.mark.parametrize("ending", ["release", "release --force", "time_limit", "idle_limit"])
def test_a_claim_that_has_ended_is_made_anew(host, ending):
    limit = f"{ending}=0.2" if "limit" in ending else ""
    first = start(host, f"step(gpulock.claim, {limit})", "step(gpulock.claim)")
    if not limit:
        host.call("gpulock", *ending.split(), first.args[0])
    host.wait_until_free()
    assert host.occupy("--devices", "0").gpu == first.gpu == "0"
    second = after(host, first)
    assert (second.mask, second.args) == ("1", held_by(host, second))


def test_a_live_claim_is_checked_without_a_command_and_its_end_is_still_seen(host):
    # The folder is in the settings, where the module cannot look it up.
    with (host.root / "config.toml").open("a") as settings:
        print(f'dir = "{host.root}/set-aside"', file=settings)
    del host.env["GPULOCK_DIR"]
    first = start(host, "gpulock.claim()", *["step(gpulock.claim)"] * 3)
    (host.bin / "gpulock").rename(host.bin / "away")
    second = after(host, first)
    (host.bin / "away").rename(host.bin / "gpulock")
    assert first.args == second.args == held_by(host, second)
    host.call("gpulock", "release", second.args[0])
    third = after(host, second)
    assert second.args != third.args == held_by(host, third)


def test_a_released_claim_that_a_nested_job_still_keeps_is_not_returned(host):
    first = start(host, "gpulock.claim()", *["step(gpulock.claim)"] * 2)
    host.spawn("gpulock", "run", "--", "gpu-job", env=first.env)
    assert host.job().gpu == "0"
    host.call("gpulock", "release", first.args[0])
    eventually(lambda: "lingering" in [held["state"] for held in host.status()["reservations"]], "it lingers")
    assert after(host, first).mask == "1"


def test_a_claim_outlives_its_keeper(host):
    first = start(host, *["step(gpulock.claim)"] * 2)
    os.kill(host.status()["reservations"][0]["keeper_pid"], signal.SIGKILL)
    assert after(host, first).args == first.args == held_by(host, first)


def test_a_new_claim_that_fails_restores_the_variables(host):
    first = start(host, *["step(gpulock.claim, timeout=0)"] * 2, env={"CUDA_VISIBLE_DEVICES": "2,3"})
    host.call("gpulock", "release", first.args[0])
    host.occupy("--gpus", "all")
    second = after(host, first)
    assert second.args[0].startswith("Timeout: ")
    assert (second.mask, second.gpu, second.env.get("GPULOCK_ID")) == ("2,3", None, None)


def test_once_cuda_has_started_only_the_same_gpu_will_do(host):
    options = ["", "timeout=0", "gpus=2", "devices=1", ""]
    first = start(host, *(f"step(gpulock.claim, {option})" for option in options))
    first.start_cuda()
    host.call("gpulock", "release", first.args[0])
    colleague = host.occupy("--devices", "0", "--ignore-busy")
    step = first
    for refusal in ["Timeout: ", "Error: cannot claim gpus=2", "Error: cannot ever reserve"]:
        step = after(host, step)
        assert step.args[0].startswith(refusal)
        assert "CUDA has started on GPU 0 and cannot move" in step.args[0]
    step.finish()
    host.wait_for_queue(1)
    colleague.finish()
    last = host.job()
    assert (last.mask, last.args) == ("0", held_by(host, last))


def test_the_same_gpus_keep_the_order_in_which_cuda_read_them(host):
    first = start(host, "step(gpulock.claim, gpus=2, devices=[3, 1])", "step(gpulock.claim)")
    first.start_cuda()
    host.call("gpulock", "release", first.args[0])
    second = after(host, first)
    assert (second.mask, second.gpu, second.uuids) == (first.mask, first.gpu, first.uuids)
    assert host.states() == ["free", "reserved", "free", "reserved"]


def test_release_restores_the_variables_and_frees_the_gpu(host):
    steps = ["step(gpulock.release)", "step(gpulock.claim)", "step(gpulock.release)", "step(gpulock.claim, gpus=2)"]
    before = start(host, *steps, env={"CUDA_VISIBLE_DEVICES": "2,3"})
    released = after(host, after(host, before))
    assert (released.env, released.args, host.states()) == (before.env, [None], ["free"] * 4)
    assert after(host, released).mask == "2,3"


def test_release_of_a_claim_that_has_ended_is_no_error(host):
    first = start(host, "step(gpulock.claim)", "step(gpulock.release)")
    host.call("gpulock", "release", first.args[0])
    second = after(host, first)
    assert (second.args, second.mask) == ([None], None)


def test_release_warns_that_cuda_stays_and_the_next_claim_returns_to_it(host):
    other = host.occupy()
    first = start(host, "step(gpulock.claim)", "step(gpulock.release)", "step(gpulock.claim)")
    first.start_cuda()
    other.finish()
    released = after(host, first)
    assert released.args[1].startswith("CUDA stays on GPU 1")
    eventually(lambda: host.states() == ["free", "busy", "free", "free"], "only the context is left")
    again = after(host, released)
    assert (again.mask, again.args) == ("1", held_by(host, again))


def test_release_is_refused_inside_a_block(host):
    step = start(host, "gpulock.claim()", "with gpulock.reserve(): step(gpulock.release)")
    assert step.args[0].startswith("Error: release() would end the claim")
    assert len(held_by(host, step)) == 2


def test_release_in_a_forked_child_leaves_the_parents_claim(host):
    script = """
        gpulock.claim()
        if os.fork() == 0:
            sys.exit(gpulock.release())
        gpu_job.work(os.wait()[1])
    """
    process = host.spawn(*python(script), stderr=subprocess.PIPE)
    job = host.job()
    assert (job.args, host.states()[0]) == ([0], "reserved")
    job.finish()
    assert process.communicate(timeout=PATIENCE)[1] == ""
