#!/bin/bash
# job NAME MANNER: the command of the jobs that meet a shutdown. Once /srv/hurry exists, each succeeds at once.
echo "$1" >>/srv/starts
[[ ! -e /srv/hurry ]] || exit 0
case $2 in
ends) ;;
stays) exec sleep 1000 ;;
saves)
    trap 'exit 0' TERM HUP
    sleep 1000 &
    wait
    ;;
fails)
    read -r <"/srv/$1"
    exit 1
    ;;
esac
