# Print an optspec for argparse to handle cmd's options that are independent of any subcommand.
function __fish_gpulock_global_optspecs
    string join \n dir= simulate= q/quiet h/help V/version
end

function __fish_gpulock_needs_command
    # Figure out if the current invocation already has a command.
    set -l cmd (commandline -opc)
    set -e cmd[1]
    argparse -s (__fish_gpulock_global_optspecs) -- $cmd 2>/dev/null
    or return
    if set -q argv[1]
        # Also print the command, so this can be used to figure out what it is.
        echo $argv[1]
        return 1
    end
    return 0
end

function __fish_gpulock_using_subcommand
    set -l cmd (__fish_gpulock_needs_command)
    test -z "$cmd"
    and return 1
    contains -- $cmd[1] $argv
end

complete -c gpulock -n "__fish_gpulock_needs_command" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_needs_command" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_needs_command" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_needs_command" -s h -l help -d 'Print help'
complete -c gpulock -n "__fish_gpulock_needs_command" -s V -l version -d 'Print version'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "run" -d 'Reserve GPUs, then become COMMAND'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "status" -d 'Show the GPUs, who has them, the queue and the bookings'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "jobs" -d 'List your submitted jobs, and how they ended'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "logs" -d 'Print a submitted job\'s log'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "wait" -d 'Wait for submitted jobs, and tell whether they failed'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "rerun" -d 'Queue ended or paused jobs again, and print their ids'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "resume" -d 'Queue what a reboot or a kill has stopped, and print the ids'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "cancel" -d 'End jobs, running or not, or a booking or a drain'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "extend" -d 'Add to a job\'s time limit'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "history" -d 'Show who had which GPU, and for how long'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "hold" -d 'Reserve GPUs for a process that already runs'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "release" -d 'End a hold or a lingering reservation'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "book" -d 'Keep GPUs for your jobs at a set time, and print the booking\'s id'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "drain" -d 'Empty GPUs for maintenance, and print the drain\'s id (as root)'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "doctor" -d 'Check this host, and say how to fix what is wrong'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "setup" -d 'Make the host\'s lock and history folders (as root)'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "guard" -d 'Report who is on a GPU that others have reserved (as root)'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "completions" -d 'Print a shell\'s completions'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "submit" -d 'Queue COMMAND in the background, and print its id'
complete -c gpulock -n "__fish_gpulock_needs_command" -f -a "help" -d 'Print this message or the help of the given subcommand(s)'
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l linger -d 'Free the GPUs once what COMMAND left running has been off them this long' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -s g -l gpus -d 'How many GPUs: a number, or all [default: 1]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -s d -l devices -d 'These GPUs (0,2 or 0-3 or UUIDs); with --gpus, that many of them' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l model -d 'Only GPUs whose name contains TEXT, in any case' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l min-memory -d 'Only GPUs with this much memory in total, free or not (40G); see --free-memory' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -s s -l share -d 'Part of each GPU: 0.25, 1/3, 25% or 10G' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l free-memory -d 'A share of this size on any GPU that has so much free, even beside use outside gpulock (20G)' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -s w -l timeout -d 'Exit 75 after waiting this long (90, 10m, 1h30m)' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -s E -l conflict-exit-code -d 'Exit with this status in place of 75' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l priority -d 'Higher is served first; may be negative' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l time-limit -d 'End the job, or the hold, after this long; a short job may then start sooner' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l reclaim-after -d 'Once its GPUs have done no work for this long, be ended as soon as that lets another job start' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l touch -d 'Open a tiny CUDA context, so that nvidia-smi shows the GPU taken' -f -a "keep\t''
once\t''"
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l note -d 'A few words for status and history' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l confine -d 'Close the other GPUs\' device nodes to COMMAND'
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l nonblock -d 'Exit 75 rather than wait'
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l next -d 'Go before your other waiting jobs of this priority; it costs other users no turn'
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l preemptible -d 'Go last, use any idle GPU, and be ended as soon as that lets another job start'
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l ignore-busy -d 'Take a GPU despite use outside gpulock, the emptiest first'
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -l uuid -d 'Put UUIDs in CUDA_VISIBLE_DEVICES'
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand run; and not __fish_gpulock_command >/dev/null" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand status" -l format -d 'What to print' -r -f -a "table\t''
json\t''
prometheus\t''"
complete -c gpulock -n "__fish_gpulock_using_subcommand status" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand status" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand status" -l json -d 'The same as --format json'
complete -c gpulock -n "__fish_gpulock_using_subcommand status" -l mine -d 'Only your own jobs and bookings, each with its id, and the drains'
complete -c gpulock -n "__fish_gpulock_using_subcommand status" -l watch -d 'Redraw every second; q or Ctrl-C ends it'
complete -c gpulock -n "__fish_gpulock_using_subcommand status" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand status" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand jobs" -l format -d 'What to print' -r -f -a "table\t''
json\t''"
complete -c gpulock -n "__fish_gpulock_using_subcommand jobs" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand jobs" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand jobs" -l failed -d 'Only those that ended in any state but ok and cancelled'
complete -c gpulock -n "__fish_gpulock_using_subcommand jobs" -l json -d 'The same as --format json'
complete -c gpulock -n "__fish_gpulock_using_subcommand jobs" -l clear -d 'Delete the records of your ended jobs, or of those named, but not their logs'
complete -c gpulock -n "__fish_gpulock_using_subcommand jobs" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand jobs" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand logs" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand logs" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand logs" -s f -l follow -d 'Go on printing through all its tries, until the job has ended'
complete -c gpulock -n "__fish_gpulock_using_subcommand logs" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand logs" -s h -l help -d 'Print help'
complete -c gpulock -n "__fish_gpulock_using_subcommand wait" -s w -l timeout -d 'Exit 75 after waiting this long' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand wait" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand wait" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand wait" -l mine -d 'All your submitted jobs, the paused ones, and any that failed and have not been waited for'
complete -c gpulock -n "__fish_gpulock_using_subcommand wait" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand wait" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l log -d 'Append the output to this file from now on; %j is the id, and %% is %' -r -F
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l after -d 'Start once these jobs of yours have succeeded; if one does not, this one is skipped' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l after-any -d 'Start once these jobs of yours have ended, in any way' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l on-end -d 'A line for sh, run when the job has ended' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l retries -d 'Queue a command that fails again, up to this many times' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -s g -l gpus -d 'How many GPUs: a number, or all [default: 1]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -s d -l devices -d 'These GPUs (0,2 or 0-3 or UUIDs); with --gpus, that many of them' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l model -d 'Only GPUs whose name contains TEXT, in any case' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l min-memory -d 'Only GPUs with this much memory in total, free or not (40G); see --free-memory' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -s s -l share -d 'Part of each GPU: 0.25, 1/3, 25% or 10G' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l free-memory -d 'A share of this size on any GPU that has so much free, even beside use outside gpulock (20G)' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -s w -l timeout -d 'Exit 75 after waiting this long (90, 10m, 1h30m)' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -s E -l conflict-exit-code -d 'Exit with this status in place of 75' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l priority -d 'Higher is served first; may be negative' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l time-limit -d 'End the job, or the hold, after this long; a short job may then start sooner' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l reclaim-after -d 'Once its GPUs have done no work for this long, be ended as soon as that lets another job start' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l touch -d 'Open a tiny CUDA context, so that nvidia-smi shows the GPU taken' -f -a "keep\t''
once\t''"
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l note -d 'A few words for status and history' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l failed -d 'All your jobs that jobs --failed lists'
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l nonblock -d 'Exit 75 rather than wait'
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l next -d 'Go before your other waiting jobs of this priority; it costs other users no turn'
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l preemptible -d 'Go last, use any idle GPU, and be ended as soon as that lets another job start'
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l ignore-busy -d 'Take a GPU despite use outside gpulock, the emptiest first'
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -l uuid -d 'Put UUIDs in CUDA_VISIBLE_DEVICES'
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand rerun" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand resume" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand resume" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand resume" -l all-users -d 'Have systemd do so for each user, as that user; the service of setup --resume runs this (as root)'
complete -c gpulock -n "__fish_gpulock_using_subcommand resume" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand resume" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand cancel" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand cancel" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand cancel" -l mine -d 'All your jobs and holds, but no booking or drain'
complete -c gpulock -n "__fish_gpulock_using_subcommand cancel" -l waiting -d 'Only those that still wait, or are paused'
complete -c gpulock -n "__fish_gpulock_using_subcommand cancel" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand cancel" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand extend" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand extend" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand extend" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand extend" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand history" -l since -d 'Only from this long ago (2h, 7d), or from this date (2026-03-01)' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand history" -l until -d 'Only until this long ago, or until the start of this date' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand history" -l user -d 'Only this user\'s jobs' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand history" -l by -d 'Sum the GPU-hours and the idle ones, and name the jobs that wasted most' -r -f -a "user\t''
gpu\t''"
complete -c gpulock -n "__fish_gpulock_using_subcommand history" -l format -d 'What to print' -r -f -a "table\t''
json\t''
csv\t''"
complete -c gpulock -n "__fish_gpulock_using_subcommand history" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand history" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand history" -l json -d 'The same as --format json'
complete -c gpulock -n "__fish_gpulock_using_subcommand history" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand history" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l pid -d 'The process to reserve for; in a shell, $$' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l idle-limit -d 'End the hold once the process has been off the GPUs this long' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l format -d 'How to print the variables' -r -f -a "sh\t''
csh\t''
fish\t''
json\t''"
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -s g -l gpus -d 'How many GPUs: a number, or all [default: 1]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -s d -l devices -d 'These GPUs (0,2 or 0-3 or UUIDs); with --gpus, that many of them' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l model -d 'Only GPUs whose name contains TEXT, in any case' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l min-memory -d 'Only GPUs with this much memory in total, free or not (40G); see --free-memory' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -s s -l share -d 'Part of each GPU: 0.25, 1/3, 25% or 10G' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l free-memory -d 'A share of this size on any GPU that has so much free, even beside use outside gpulock (20G)' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -s w -l timeout -d 'Exit 75 after waiting this long (90, 10m, 1h30m)' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -s E -l conflict-exit-code -d 'Exit with this status in place of 75' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l priority -d 'Higher is served first; may be negative' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l time-limit -d 'End the job, or the hold, after this long; a short job may then start sooner' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l reclaim-after -d 'Once its GPUs have done no work for this long, be ended as soon as that lets another job start' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l touch -d 'Open a tiny CUDA context, so that nvidia-smi shows the GPU taken' -f -a "keep\t''
once\t''"
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l note -d 'A few words for status and history' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l nonblock -d 'Exit 75 rather than wait'
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l next -d 'Go before your other waiting jobs of this priority; it costs other users no turn'
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l preemptible -d 'Go last, use any idle GPU, and be ended as soon as that lets another job start'
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l ignore-busy -d 'Take a GPU despite use outside gpulock, the emptiest first'
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -l uuid -d 'Put UUIDs in CUDA_VISIBLE_DEVICES'
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand hold" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand release" -l format -d 'How to print the lines that restore the variables' -r -f -a "sh\t''
csh\t''
fish\t''"
complete -c gpulock -n "__fish_gpulock_using_subcommand release" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand release" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand release" -l force -d 'End a running command too: SIGTERM, then SIGKILL after the host\'s grace (30 s)'
complete -c gpulock -n "__fish_gpulock_using_subcommand release" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand release" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand book" -s g -l gpus -d 'How many GPUs: a number, or all [default: 1]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand book" -s d -l devices -d 'These GPUs (0,2 or 0-3 or UUIDs); with --gpus, that many of them' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand book" -l model -d 'Only GPUs whose name contains TEXT, in any case' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand book" -l for -d 'How long the booking lasts (90m, 2h)' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand book" -l from -d 'When it begins: 2h from now, 14:00, or "2026-03-06 14:00" [default: now]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand book" -l note -d 'A few words for status, and for those who must wait' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand book" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand book" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand book" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand book" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand drain" -s d -l devices -d 'Only these GPUs (0,2 or 0-3 or UUIDs) [default: every GPU]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand drain" -l for -d 'How long the drain lasts (90m, 2h) [default: until it is cancelled]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand drain" -l from -d 'When it begins: 2h from now, 14:00, or "2026-03-06 14:00" [default: now]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand drain" -l note -d 'A few words for status, and for those who must wait' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand drain" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand drain" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand drain" -l wait -d 'Return only once the drain has begun and its GPUs are empty'
complete -c gpulock -n "__fish_gpulock_using_subcommand drain" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand drain" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand doctor" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand doctor" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand doctor" -l test -d 'Also reserve each free GPU in turn, and have CUDA confirm that it is the right one'
complete -c gpulock -n "__fish_gpulock_using_subcommand doctor" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand doctor" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand setup" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand setup" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand setup" -l hide -d 'Also hide the GPUs from login shells until they reserve one'
complete -c gpulock -n "__fish_gpulock_using_subcommand setup" -l guard -d 'Also install a systemd timer that runs guard every minute, and only warns'
complete -c gpulock -n "__fish_gpulock_using_subcommand setup" -l resume -d 'Also install a systemd service that runs resume at boot, for each user and as that user'
complete -c gpulock -n "__fish_gpulock_using_subcommand setup" -l print -d 'Only show what would be done; this needs no root'
complete -c gpulock -n "__fish_gpulock_using_subcommand setup" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand setup" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand guard" -l kill-after -d 'End a process that was first seen at least this long ago' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand guard" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand guard" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand guard" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand guard" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand completions" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand completions" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand completions" -l jobs -d 'Print your jobs\' ids instead, as the completions offer them'
complete -c gpulock -n "__fish_gpulock_using_subcommand completions" -l submitted -d 'With --jobs, print your submitted jobs, even those that have ended'
complete -c gpulock -n "__fish_gpulock_using_subcommand completions" -l bookings -d 'With --jobs, print your bookings too'
complete -c gpulock -n "__fish_gpulock_using_subcommand completions" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand completions" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l log -d 'Append the job\'s output to this file; %j is the id, and %% is % [default: gpulock-%j.log]' -r -F
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l retries -d 'Queue a command that fails again, up to this many times' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l after -d 'Start once these jobs of yours have succeeded; if one does not, this one is skipped' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l after-any -d 'Start once these jobs of yours have ended, in any way' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l on-end -d 'A line for sh, run when the job has ended' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l linger -d 'Free the GPUs once what COMMAND left running has been off them this long' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -s g -l gpus -d 'How many GPUs: a number, or all [default: 1]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -s d -l devices -d 'These GPUs (0,2 or 0-3 or UUIDs); with --gpus, that many of them' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l model -d 'Only GPUs whose name contains TEXT, in any case' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l min-memory -d 'Only GPUs with this much memory in total, free or not (40G); see --free-memory' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -s s -l share -d 'Part of each GPU: 0.25, 1/3, 25% or 10G' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l free-memory -d 'A share of this size on any GPU that has so much free, even beside use outside gpulock (20G)' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -s w -l timeout -d 'Exit 75 after waiting this long (90, 10m, 1h30m)' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -s E -l conflict-exit-code -d 'Exit with this status in place of 75' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l priority -d 'Higher is served first; may be negative' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l time-limit -d 'End the job, or the hold, after this long; a short job may then start sooner' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l reclaim-after -d 'Once its GPUs have done no work for this long, be ended as soon as that lets another job start' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l touch -d 'Open a tiny CUDA context, so that nvidia-smi shows the GPU taken' -f -a "keep\t''
once\t''"
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l note -d 'A few words for status and history' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l dir -d 'The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]' -r -f -a "(__fish_complete_directories)"
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l simulate -d 'Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]' -r -f
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l confine -d 'Close the other GPUs\' device nodes to COMMAND'
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l nonblock -d 'Exit 75 rather than wait'
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l next -d 'Go before your other waiting jobs of this priority; it costs other users no turn'
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l preemptible -d 'Go last, use any idle GPU, and be ended as soon as that lets another job start'
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l ignore-busy -d 'Take a GPU despite use outside gpulock, the emptiest first'
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -l uuid -d 'Put UUIDs in CUDA_VISIBLE_DEVICES'
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -s q -l quiet -d 'Say nothing about waiting'
complete -c gpulock -n "__fish_gpulock_using_subcommand submit; and not __fish_gpulock_command >/dev/null" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "run" -d 'Reserve GPUs, then become COMMAND'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "status" -d 'Show the GPUs, who has them, the queue and the bookings'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "jobs" -d 'List your submitted jobs, and how they ended'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "logs" -d 'Print a submitted job\'s log'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "wait" -d 'Wait for submitted jobs, and tell whether they failed'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "rerun" -d 'Queue ended or paused jobs again, and print their ids'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "resume" -d 'Queue what a reboot or a kill has stopped, and print the ids'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "cancel" -d 'End jobs, running or not, or a booking or a drain'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "extend" -d 'Add to a job\'s time limit'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "history" -d 'Show who had which GPU, and for how long'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "hold" -d 'Reserve GPUs for a process that already runs'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "release" -d 'End a hold or a lingering reservation'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "book" -d 'Keep GPUs for your jobs at a set time, and print the booking\'s id'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "drain" -d 'Empty GPUs for maintenance, and print the drain\'s id (as root)'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "doctor" -d 'Check this host, and say how to fix what is wrong'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "setup" -d 'Make the host\'s lock and history folders (as root)'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "guard" -d 'Report who is on a GPU that others have reserved (as root)'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "completions" -d 'Print a shell\'s completions'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "submit" -d 'Queue COMMAND in the background, and print its id'
complete -c gpulock -n "__fish_gpulock_using_subcommand help; and not __fish_seen_subcommand_from run status jobs logs wait rerun resume cancel extend history hold release book drain doctor setup guard completions submit help" -f -a "help" -d 'Print this message or the help of the given subcommand(s)'

# Prints the command of `gpulock run` up to the cursor, and fails if the cursor is not in it.
function __fish_gpulock_command
    set -l takes_value '^(-[qh]*[gdswE]|--(log|retries|after|after-any|on-end|linger|gpus|devices|model|min-memory|share|free-memory|timeout|conflict-exit-code|priority|time-limit|reclaim-after|note|dir|simulate))$'
    set -l current (commandline -ct | string collect)
    set -l words (commandline -opc | string escape --no-quoted) "$current"
    set -l in_run false
    set -l dashes false
    while set -e words[1]; and set -q words[1]
        if $in_run; and begin; $dashes; or not string match -q -- '-*' $words[1]; end
            echo "$words"
            return 0
        else if test "$words[1]" = --
            set dashes true
        else if string match -qr -- $takes_value $words[1]
            set -e words[1]
        else if contains -- "$words[1]" run submit
            set in_run true
        else if not string match -q -- '-*' $words[1]
            break
        end
    end
    return 1
end

complete -c gpulock -n "__fish_gpulock_command >/dev/null" -f -k -a '(complete -C (__fish_gpulock_command))'
complete -c gpulock -n "__fish_gpulock_using_subcommand completions" -a "bash zsh fish"
complete -c gpulock -n "__fish_gpulock_using_subcommand wait extend release" -a "(gpulock completions --jobs 2>/dev/null)"
complete -c gpulock -n "__fish_gpulock_using_subcommand cancel" -a "(gpulock completions --jobs --bookings 2>/dev/null)"
complete -c gpulock -n "__fish_gpulock_using_subcommand jobs logs rerun" -k -a "(gpulock completions --jobs --submitted 2>/dev/null)"
complete -c gpulock -f
