"""`import gpulock` against the real command. What lasts for a process's life is tested in a process of its own."""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from unittest import mock

import pytest
from gpu_host import PATIENCE, ROOT, eventually, python

import gpulock

FREE = ["free"] * 4


@pytest.fixture(autouse=True)
def on_the_host(host):
    with mock.patch.dict(os.environ, host.env, clear=True):
        yield


def test_reserve_sets_the_variables_and_holds_the_gpus(host):
    host.occupy("--devices", "0")
    with gpulock.reserve(gpus=2) as held:
        assert held == gpulock.Reservation(os.environ["GPULOCK_ID"], ("1", "2"), tuple(host.uuids[1:3]), None)
        assert os.environ["CUDA_VISIBLE_DEVICES"] == gpulock.current_gpu() == "1,2"
        assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
        assert host.states() == ["reserved", "reserved", "reserved", "free"]
    assert host.states() == ["reserved", "free", "free", "free"]


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt, SystemExit])
def test_every_way_out_of_a_block_restores_and_releases(host, error):
    os.environ.update(CUDA_VISIBLE_DEVICES="2,3", GPULOCK_SHARE="left over")
    before = dict(os.environ)
    with pytest.raises(error) if error else contextlib.nullcontext(), gpulock.reserve() as held:
        assert (held.gpus, held.share, os.environ.get("GPULOCK_SHARE")) == (("2",), None, None)
        if error:
            raise error
    assert dict(os.environ) == before
    assert host.states() == FREE


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ({}, "0"),
        ({"gpus": "all"}, "0123"),
        ({"devices": 2}, "2"),
        ({"devices": [3, "1"]}, "13"),
        ({"devices": "1-3", "gpus": 2}, "12"),
        ({"model": "t4"}, "3"),
        ({"min_memory": "40G", "gpus": "all"}, "012"),
        ({"priority": -1, "timeout": "10m"}, "0"),
    ],
)
def test_options_choose_the_gpus(options, gpus):
    with gpulock.reserve(**options) as held:
        assert sorted(held.gpus) == list(gpus)


@pytest.mark.parametrize("share", [0.25, "25%", Fraction(1, 4)])
def test_a_share_and_a_note_show_in_status(share):
    with gpulock.reserve(share=share, note="--two words") as held:
        assert held.share == 0.25
        (shown,) = gpulock.status()["reservations"]
        assert [shown[key] for key in ("id", "pid", "share", "note")] == [held.id, os.getpid(), 0.25, "--two words"]


@pytest.mark.parametrize("limit", ["time_limit", "idle_limit"])
def test_a_limit_ends_a_blocks_reservation(host, limit):
    script = f"with gpulock.reserve({limit}=0.2): gpu_job.work()"
    process = host.spawn(*python(script), stderr=subprocess.PIPE)
    job = host.job()
    host.wait_until_free()
    job.finish()
    assert f"it has reached its {limit.replace('_', ' ')}" in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0


def test_an_idle_block_gives_way_to_a_waiter(host):
    script = "with gpulock.reserve('all', reclaim_after=0.2): gpu_job.work()"
    process = host.spawn(*python(script), stderr=subprocess.PIPE)
    job = host.job()
    with gpulock.reserve(timeout=PATIENCE):
        job.finish()
    assert "it was idle" in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0


def test_free_memory_takes_a_share_of_a_gpu_that_has_the_room(host):
    with (host.lib / "host").open("a") as driver:
        driver.writelines(f"proc {gpu} {os.getppid()} {mib} C\n" for gpu, mib in enumerate([75000, 30000, 70000]))
    with gpulock.reserve(free_memory="20GiB", timeout=0) as held:
        assert (held.gpus, held.share) == (("1",), pytest.approx(20 * 1024 / 81559, abs=0.001))
    with pytest.raises(gpulock.Timeout):
        gpulock.claim(free_memory="60GiB", timeout=0)
    with pytest.raises(gpulock.Error, match="--share"):
        gpulock.claim(free_memory="1G", share=0.5)


def test_no_gpus_hides_them_all_and_leaves_an_outer_block_held(host):
    with gpulock.reserve() as outer:
        with gpulock.reserve(gpus=0) as inner:
            assert inner == gpulock.Reservation(None, (), (), None)
            assert (os.environ["CUDA_VISIBLE_DEVICES"], gpulock.current_gpu()) == ("", None)
        assert (os.environ["GPULOCK_ID"], gpulock.current_gpu()) == (outer.id, "0")
        assert host.states()[0] == "reserved"


def test_an_inner_block_divides_the_outer_one():
    with gpulock.reserve(devices="2,3"):
        with gpulock.reserve(share=0.5, timeout=0) as inner:
            assert (inner.gpus, inner.share) == (("2",), 0.5)
        assert (gpulock.current_gpu(), os.environ.get("GPULOCK_SHARE")) == ("2,3", None)


def test_blocks_may_end_out_of_order(host):
    before = dict(os.environ)
    with contextlib.ExitStack() as first:
        first.enter_context(gpulock.reserve(gpus=2))
        with gpulock.reserve():
            first.close()
            assert (gpulock.current_gpu(), host.states()[0]) == ("0", "reserved")
    assert dict(os.environ) == before
    host.wait_until_free()


@pytest.mark.parametrize(("timeout", "words"), [(0, "cannot get 1 GPU now"), (0.2, "did not get 1 GPU within 200ms")])
def test_no_gpu_in_time_is_a_timeout_error(host, capsys, timeout, words):
    host.occupy("--gpus", "all")
    before = dict(os.environ)
    with pytest.raises(TimeoutError, match=f"^{words}") as raised, gpulock.reserve(timeout=timeout):
        pytest.fail("the block ran")
    assert isinstance(raised.value, gpulock.Error)
    assert words not in capsys.readouterr().err
    assert dict(os.environ) == before
    # Pools and Celery send errors from process to process.
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), str(copy)) == (gpulock.Timeout, str(raised.value))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gpus": 5}, "cannot ever reserve 5 GPUs"),
        ({"gpus": -1}, "--gpus"),
        ({"share": 0}, "--share"),
        ({"timeout": -1}, "not a duration"),
        ({"devices": []}, "--devices"),
    ],
)
def test_a_bad_request_raises_with_the_commands_message(options, words):
    with pytest.raises(gpulock.Error, match=words) as raised, gpulock.reserve(**options):
        pytest.fail("the block ran")
    assert not isinstance(raised.value, TimeoutError)


def test_a_failure_raises_though_sigchld_is_ignored(host):
    script = "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); gpulock.claim(gpus=5)"
    assert "gpulock.Error: cannot ever reserve 5 GPUs" in host.call(*python(script), status=1)[1]


def test_a_waiter_says_why_while_it_waits(host):
    holder = host.occupy("--gpus", "all")
    waiter = host.spawn(*python("with gpulock.reserve(timeout=80): gpu_job.work()"), stderr=subprocess.PIPE)
    assert waiter.stderr.readline().startswith("gpulock: waiting for 1 GPU: GPUs 0,1,2,3 are held by ")
    holder.finish()
    assert host.job().gpu == "0"


@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["as a notebook does", "as a terminal does"])
def test_an_interrupted_wait_leaves_the_queue(host, kill):
    holder = host.occupy("--gpus", "all")
    script = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with gpulock.reserve(timeout=80):
                gpu_job.work("reserved")
        except KeyboardInterrupt:
            gpu_job.work("interrupted")
    """
    waiter = host.spawn(*python(script), stderr=subprocess.PIPE)
    assert "waiting" in waiter.stderr.readline()
    kill(waiter.pid, signal.SIGINT)
    job = host.job()
    assert (job.args, job.mask, host.status()["queue"]) == (["interrupted"], None, [])
    holder.finish()
    host.wait_until_free()


def test_an_interrupt_at_the_moment_of_the_grant_gives_the_gpu_back(host):
    holder = host.occupy("--gpus", "all")

    script = """
        class Interrupting:
            def write(self, text):
                gpu_job.work("waiting")
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)  # until `hold` has succeeded
                raise KeyboardInterrupt

        sys.stderr = Interrupting()
        try:
            gpulock.claim()
        except KeyboardInterrupt:
            sys.stderr = sys.__stderr__
            gpu_job.work("interrupted")
    """
    host.spawn(*python(script))
    host.job().finish()
    holder.finish()
    job = host.job()
    assert (job.args, job.mask, host.states()) == (["interrupted"], None, FREE)


def test_a_hold_that_ended_early_is_reported_and_is_no_error(host, capsys):
    with gpulock.reserve() as held:
        host.call("gpulock", "release", held.id)
    assert capsys.readouterr().err == f"gpulock: reservation {held.id} had already ended\n"
    assert gpulock.current_gpu() is None


def test_a_hold_whose_keeper_was_killed_is_released(host):
    with gpulock.reserve():
        os.kill(host.status()["reservations"][0]["keeper_pid"], signal.SIGKILL)
        eventually(lambda: host.status()["reservations"][0]["keeper_pid"] is None, "the keeper has gone")
    assert host.states() == FREE


def test_a_hold_that_cannot_be_released_raises(host):
    script = """
        with gpulock.reserve():
            gpu_job.work()
    """
    process = host.spawn(*python(script), stderr=subprocess.PIPE)
    job = host.job()
    keeper = host.status()["reservations"][0]["keeper_pid"]
    os.kill(keeper, signal.SIGSTOP)
    try:
        job.finish()
        errors = process.communicate(timeout=PATIENCE)[1]
    finally:
        os.kill(keeper, signal.SIGCONT)
    assert f"gpulock.Error: reservation {job.env['GPULOCK_ID']} of " in errors
    assert f"kill -CONT {keeper}" in errors
    host.wait_until_free()


def test_release_finds_the_hold_though_the_block_changed_the_environment(host):
    with gpulock.reserve():
        os.environ.update(PATH="/nowhere", GPULOCK_DIR=str(host.root / "elsewhere"))
    assert host.states() == FREE


def test_a_second_thread_is_refused_only_while_the_first_has_a_block():
    def reserve():
        with gpulock.reserve(timeout=0) as held:
            return held.gpus

    with ThreadPoolExecutor(1) as thread:
        with gpulock.reserve(devices=2):
            with pytest.raises(gpulock.Error, match="another thread"):
                thread.submit(reserve).result(PATIENCE)
            assert thread.submit(gpulock.current_gpu).result(PATIENCE) == "2"
        assert thread.submit(reserve).result(PATIENCE) == ("0",)


def test_a_forked_child_that_leaves_the_block_releases_nothing(host):
    script = """
        with gpulock.reserve():
            if child := os.fork():
                gpu_job.work(os.waitpid(child, 0)[1])
    """
    host.spawn(*python(script))
    assert host.job().args == [0]
    assert host.states()[0] == "reserved"


def test_current_gpu_answers_in_subprocesses_and_under_run(host):
    ask = python("print(gpulock.current_gpu())")
    assert subprocess.check_output(ask) == b"None\n"
    with gpulock.reserve(devices=3):
        assert subprocess.check_output(ask) == b"3\n"
    assert host.call("gpulock", "run", "--devices", "1", "--", *ask)[0] == "1\n"


def test_claim_is_made_once_among_threads_and_lasts_until_the_process_is_killed(host):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        claims = set(ThreadPoolExecutor(4).map(lambda _: gpulock.claim(), range(4)))
        gpu_job.work(*(claim.id for claim in claims | {gpulock.claim(gpus=2)}))
    """
    process = host.spawn(*python(script))
    assert host.job().args == [reservation["id"] for reservation in host.status()["reservations"]]
    assert host.states() == ["reserved", *FREE[1:]]
    process.kill()
    host.wait_until_free()


def test_forked_children_make_claims_of_their_own(host):
    script = """
        gpulock.claim(devices="2,3")
        for _ in range(2):
            if os.fork() == 0:
                sys.exit(gpu_job.work(*gpulock.claim().gpus))
        os.wait(), os.wait()
    """
    host.spawn(*python(script))
    assert sorted(host.job().args for _ in range(2)) == [["2"], ["3"]]


def test_a_failed_claim_can_be_tried_again(host):
    holder = host.occupy("--gpus", "all")
    script = """
        try:
            gpulock.claim(timeout=0)
        except gpulock.Timeout:
            gpu_job.work()
        gpulock.claim()
        gpu_job.work()
    """
    host.spawn(*python(script))
    refused = host.job()
    assert refused.gpu is None
    holder.finish()
    refused.finish()
    assert host.job().gpu == "0"


def test_claim_is_refused_inside_a_block():
    with gpulock.reserve(), pytest.raises(gpulock.Error, match="would outlast"):
        gpulock.claim()


@pytest.mark.parametrize("call", ["gpulock.claim()", "with gpulock.reserve(): pass"])
def test_only_a_started_cuda_draws_a_warning_and_it_names_the_callers_line(host, call):
    assert host.call(*python(f"import ctypes; cuda = ctypes.CDLL('libcuda.so.1')\n{call}"))[1] == ""
    errors = host.call(*python(f"gpu_job.start_cuda()\n{call}"))[1]
    assert errors.startswith("<string>:3: CudaStartedWarning: CUDA has already started")


@pytest.mark.parametrize("packages", ["lib/python3/site-packages", "."], ids=["prefix", "target"])
def test_the_command_installed_with_the_module_is_found_off_path(host, packages):
    prefix = host.root / "prefix"
    shutil.copytree(ROOT / "src/python/gpulock", prefix / packages / "gpulock")
    shutil.copytree(host.bin, prefix / "bin")
    env = {"PATH": "/nowhere", "PYTHONPATH": str(prefix / packages)}
    assert host.call(sys.executable, "-c", "import gpulock; print(*gpulock.claim().gpus)", env=env)[0] == "0\n"


def test_a_missing_command_raises(monkeypatch):
    os.environ["PATH"] = "/nowhere"
    monkeypatch.setattr("sysconfig.get_path", lambda _: "/nowhere")
    with pytest.raises(gpulock.Error, match="cannot find the gpulock command"):
        gpulock.status()
