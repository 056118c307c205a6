"""in-tmux.sh and in-screen.sh, each with a socket folder of its own."""

import subprocess

import pytest
from gpu_host import PATIENCE, RECIPES, eventually, need

END = {"tmux": ["tmux", "kill-session", "-t", "train"], "screen": ["screen", "-S", "train", "-X", "quit"]}
each_tool = pytest.mark.parametrize("tool", ["tmux", "screen"], indirect=True)
only_tmux = pytest.mark.parametrize("tool", ["tmux"], indirect=True)


@pytest.fixture
def tool(host, request):
    need(request.param)
    sockets = host.root / "sockets"
    sockets.mkdir(mode=0o700)
    host.env.update(TMUX_TMPDIR=str(sockets), SCREENDIR=str(sockets), SHELL="/bin/sh")
    yield request.param
    stop = ["tmux", "kill-server"] if request.param == "tmux" else END["screen"]
    host.spawn(*stop, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).wait(PATIENCE)


def start(host, tool, *request, **options):
    recipe = host.spawn(RECIPES / f"in-{tool}.sh", "train", *request, "--", "gpu-job", "two words", **options)
    assert recipe.wait(PATIENCE) == 0


def output(host, tool):
    if tool == "tmux":
        return host.call("tmux", "capture-pane", "-p", "-S", "-", "-t", "train")[0]
    return (host.root / "train.log").read_text()


@each_tool
def test_a_detached_job_waits_runs_and_leaves_its_output(host, tool):
    holder = host.occupy("--gpus", "all")
    start(host, tool, "--gpus", "2")
    host.wait_for_queue(1)
    holder.finish()
    job = host.job()
    assert (job.mask, job.args, host.states()) == ("0,1", ["two words"], ["reserved"] * 2 + ["free"] * 2)
    job.finish()
    host.wait_until_free()
    eventually(lambda: "gpu-job is done" in output(host, tool), "the output is there")


@each_tool
def test_ending_the_session_frees_the_gpu(host, tool):
    start(host, tool)
    job = host.job()
    host.call(*END[tool])
    assert job.has_ended()
    host.wait_until_free()


@only_tmux
@pytest.mark.parametrize(("mask", "gpu"), [(None, "0"), ("2,3", "2")])
def test_the_shells_mask_counts_and_not_the_servers(host, tool, mask, gpu):
    host.call("tmux", "new-session", "-d", "cat", env={"CUDA_VISIBLE_DEVICES": "1"})
    start(host, tool, env={"CUDA_VISIBLE_DEVICES": mask})
    assert host.job().gpu == gpu


@only_tmux
def test_gpulock_around_tmux_warns_and_leaves_the_work_unreserved(host, tool):
    host.call("tmux", "new-session", "-d", "cat")
    errors = host.call("gpulock", "run", "--", "tmux", "new-session", "-d", "gpu-job")[1]
    assert "tmux" in errors
    assert host.job().mask is None
    host.wait_until_free()
