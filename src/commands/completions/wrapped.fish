
# Prints the command of `gpulock run` up to the cursor, and fails if the cursor is not in it.
function __fish_gpulock_command
    set -l takes_value '@TAKES_VALUE@'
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
