"""Enough of `docker run` for the recipes: bind mounts, an entry point, and new pid, mount and network namespaces.

The image is this host, with /run, /var/lib and /usr/local/bin empty.
DOCKER_GPUS tells the command what --gpus was.
"""

import argparse
import os
import shlex
import sys

parser = argparse.ArgumentParser()
parser.add_argument("verb", choices=["run"])
parser.add_argument("--rm", action="store_true")
parser.add_argument("--init", action="store_true")
parser.add_argument("--gpus", required=True)
parser.add_argument("--mount", action="append", default=[])
parser.add_argument("--env", action="append", default=[])
parser.add_argument("--entrypoint")
parser.add_argument("image")
# Split by hand, because argparse would swallow the command's `--`.
words = sys.argv[1:]
end = words.index("test-image") + 1
options, command = parser.parse_args(words[:end]), words[end:]

steps = [["mount", "-t", "tmpfs", "none", folder] for folder in ("/run", "/var/lib", "/usr/local/bin")]
for mount in options.mount:
    fields = dict(field.partition("=")[::2] for field in mount.split(","))
    source, target = fields["source"], fields["target"]
    steps.append(["mkdir", "-p", target] if os.path.isdir(source) else ["touch", target])
    steps.append(["mount", "-o", "bind,ro" if "readonly" in fields else "bind", source, target])
steps.append(["exec", *filter(None, [options.entrypoint]), *command])

# Docker passes on none of the caller's variables unasked. These stand for the image's.
names = ["PATH", "HOME", "LD_LIBRARY_PATH", "GPULOCK_CONFIG", "TEST_DOOR"]
env = {name: os.environ[name] for name in names + options.env}
unshare = ["unshare", "--pid", "--mount", "--net", "--mount-proc", "--kill-child"]
os.execvpe("unshare", [*unshare, "sh", "-ec", "\n".join(map(shlex.join, steps))], {**env, "DOCKER_GPUS": options.gpus})
