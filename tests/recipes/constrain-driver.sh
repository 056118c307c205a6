#!/bin/bash
# A Slurm TaskProlog. A real driver shows a process only the GPUs whose device nodes it may open, numbered from 0.
# This gives each task a copy of the stand-in driver that does the same, by trying the nodes in the task's cgroup.
set -eu

whole=$HOME/lib
view=$(mktemp -d "$HOME/view.XXXXXX")
cp -r "$whole/." "$view"
while read -r line; do
    read -r kind _ minor _ <<<"$line"
    if [ "$kind" != gpu ] || [[ $(LC_ALL=C head -c0 "${SLURM_CONF%/*}/dev/nvidia$minor" 2>&1) != *"not permitted" ]]; then
        echo "$line"
    fi
done <"$whole/host" >"$view/host"
echo "export LD_LIBRARY_PATH=$view"
