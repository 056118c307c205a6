#!/bin/bash
# A throw-away Slurm with one node and four GPU device nodes that have no driver behind them.
#
#   unshare --net --mount slurm-lab.sh FOLDER no-gres|gres|constrained
#
# It prints "ready", and runs until its input closes. Its network has only loopback, so reach it with
# `nsenter --net --target PID` and SLURM_CONF=FOLDER/slurm.conf. It needs root, and `constrained` needs cgroup v1.
set -euo pipefail

lab=$1 setup=$2
here=$(dirname "$(realpath "$0")")
export SLURM_CONF=$lab/slurm.conf
daemons=() cgroups=()

if [ -n "$(ip -oneline link show up)" ]; then
    echo "start this under: unshare --net --mount" >&2
    exit 2
fi
ip link set lo up
# Slurm resolves names with AI_ADDRCONFIG, for which 127.0.0.1 is no address.
ip address add 127.0.0.2/8 dev lo

stop() {
    set +e
    # Jobs go first, or their slurmstepd outlives slurmd.
    for _ in {1..50}; do
        jobs=$(timeout 5 squeue --noheader --format %A)
        [ -n "$jobs" ] || break
        xargs timeout 5 scancel <<<"$jobs"
        sleep 0.3
    done
    for daemon in "${daemons[@]}"; do
        kill "$daemon"
        wait "$daemon"
    done
    for cgroup in "${cgroups[@]}"; do
        find "$cgroup" -depth -type d -exec rmdir {} +
    done
}
trap stop EXIT

cd "$lab"
mkdir state spool dev
(umask 077 && head -c 128 /dev/urandom >munge.key)
node=$(hostname -s)
gres='' settings=()

if [ "$setup" != no-gres ]; then
    # Major 240 is set aside for local use.
    for minor in 0 1 2 3; do mknod "dev/nvidia$minor" c 240 "$minor"; done
    printf '%s\n' "Name=gpu File=$lab/dev/nvidia[0-3]" "Name=shard Count=8" >gres.conf
    gres=Gres=gpu:4,shard:8
    settings+=("GresTypes=gpu,shard")
fi
if [ "$setup" = constrained ]; then
    # Slurm gets a subtree of its own, below the cgroup that we are in.
    for controller in devices freezer; do
        ours=$(awk -F: -v name=$controller '$2 == name {print $3}' /proc/self/cgroup)
        cgroup=/sys/fs/cgroup/$controller$ours/slurm-lab.$$
        mkdir "$cgroup"
        cgroups+=("$cgroup")
        mkdir -p "cgroup/$controller"
        mount --bind "$cgroup" "cgroup/$controller"
    done
    printf '%s\n' CgroupPlugin=cgroup/v1 "CgroupMountpoint=$lab/cgroup" ConstrainDevices=yes >cgroup.conf
    settings+=(ProctrackType=proctrack/cgroup TaskPlugin=task/cgroup "TaskProlog=$here/constrain-driver.sh")
else
    settings+=(ProctrackType=proctrack/linuxproc)
fi

cat >slurm.conf <<CONF
ClusterName=lab
SlurmctldHost=$node(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$lab/munge.sock
StateSaveLocation=$lab/state
SlurmdSpoolDir=$lab/spool
SlurmctldPidFile=$lab/slurmctld.pid
SlurmdPidFile=$lab/slurmd.pid
SlurmctldLogFile=$lab/slurmctld.log
SlurmdLogFile=$lab/slurmd.log
MailProg=/bin/true
MpiDefault=none
MessageTimeout=30
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=3
NodeName=$node NodeAddr=127.0.0.1 CPUs=16 RealMemory=64000 $gres
PartitionName=lab Nodes=ALL Default=YES State=UP
$(printf '%s\n' "${settings[@]}")
CONF

start() {
    "$@" </dev/null >"$1.out" 2>&1 &
    daemons=($! "${daemons[@]}")
}

await() {
    local deadline=$((SECONDS + 60))
    until "$@"; do
        if ((SECONDS > deadline)); then
            tail -n 20 ./*.out >&2
            exit 1
        fi
        sleep 0.1
    done
}

is_listening() { [ -n "$(ss --no-header --listening --tcp sport = 6817)" ]; }
is_idle() { [ "$(timeout 5 sinfo --noheader --format %t)" = idle ]; }

# --force, because munged otherwise refuses a socket that other users cannot reach.
start munged --foreground --force --socket="$lab/munge.sock" --key-file="$lab/munge.key" \
    --pid-file="$lab/munged.pid" --seed-file="$lab/munged.seed"
await test -S munge.sock
start slurmctld -D
await is_listening
start slurmd -D
await is_idle

echo ready
cat >/dev/null
