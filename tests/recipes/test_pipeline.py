"""pipeline.sh, with a stand-in for mail."""

import json
import os

import pytest
from gpu_host import RECIPES


@pytest.fixture
def pipeline(host):
    """Returns the last job's id, and a function that waits for the next message."""
    (host.root / "tools").mkdir()
    mail, inbox = host.root / "tools/mail", host.root / "inbox"
    mail.write_text('#!/bin/sh\n{ echo "$2"; cat; } >inbox\n')
    mail.chmod(0o755)
    os.mkfifo(inbox)
    last = host.call(RECIPES / "pipeline.sh", "gpu-job", env={"PATH": f"{mail.parent}:{host.env['PATH']}"})[0].strip()
    yield last, lambda: host.call("cat", inbox)[0].splitlines()
    host.call("gpulock", "cancel", "--mine")


def prepare_and_start_training(host):
    prepare = host.job()
    assert (prepare.args, prepare.mask, host.status()["queue"]) == (["prepare"], "", [])
    prepare.finish()
    trainings = sorted((host.job() for _ in range(3)), key=lambda job: job.args)
    assert [job.args for job in trainings] == [["train", "--lr", rate] for rate in ("0.001", "0.01", "0.1")]
    return trainings


def test_the_evaluation_follows_every_training_and_is_announced(host, pipeline):
    last, next_message = pipeline
    for job in prepare_and_start_training(host):
        assert json.loads(host.call("gpulock", "jobs", "--json", last)[0])["jobs"][0]["tries"] == 0
        job.finish()
    evaluation = host.job()
    assert evaluation.args == ["evaluate"]
    evaluation.finish()
    assert next_message() == [f"Evaluation {last}: ok", "gpu-job is done"]
    host.call("gpulock", "wait", "--mine")


def test_a_failed_training_is_announced_and_the_rest_follows_its_rerun(host, pipeline):
    last, next_message = pipeline
    for job, status in zip(prepare_and_start_training(host), (0, 0, 3)):
        job.finish(status)
    assert next_message() == [f"Evaluation {last}: skipped"]
    host.call("gpulock", "wait", "--mine", status=3)

    host.call("gpulock", "rerun", "--failed")
    for args in (["train", "--lr", "0.1"], ["evaluate"]):
        job = host.job()
        assert job.args == args
        job.finish()
    assert next_message()[0] == f"Evaluation {last}: ok"
