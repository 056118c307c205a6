#!/bin/bash
# during-shutdown NAME: makes bob's job of that name fail, and holds the shutdown until it has ended or started again.
echo >"/srv/$1"
until [[ $(grep --count --line-regexp "$1" /srv/starts) != 1 ]] || grep --quiet "job .* is" "/home/bob/$1.log"; do
    sleep 0.1
done
