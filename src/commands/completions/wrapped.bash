
# Prints the index in COMP_WORDS at which the command of `gpulock run` starts, if the cursor is in it.
_gpulock_command_start() {
    local takes_value='@TAKES_VALUE@'
    local line=${COMP_LINE#*"${COMP_WORDS[0]}"} i word before in_run= is_value= dashes=
    for ((i = 1; i <= COMP_CWORD; i++)); do
        word=${COMP_WORDS[i]} before=${line:0:1}
        line=${line#*"$word"}
        if [[ $before != [[:space:]] || $is_value ]]; then
            # An option's value, or a piece of --gpus=2 or 1:0, which bash splits.
            is_value=
        elif [[ $in_run && ($dashes || $word != -*) ]]; then
            echo "$i"
            return
        elif [[ $word == -- ]]; then
            dashes=yes
        elif [[ $word =~ $takes_value ]]; then
            is_value=yes
        elif [[ $word == run || $word == submit ]]; then
            in_run=yes
        elif [[ $word != -* ]]; then
            return
        fi
    done
}

_gpulock_or_command() {
    local start previous=$3
    start=$(_gpulock_command_start)
    local before=" ${COMP_WORDS[*]:1:COMP_CWORD-1} " takes_value='@TAKES_VALUE@|^(=|--format)$' which=
    [[ $before =~ \ (jobs|logs|rerun)\  ]] && which=--submitted
    [[ $before =~ \ cancel\  ]] && which=--bookings
    if [[ ! $start && ($which || $before =~ \ (wait|extend|release)\ ) && $2 != -* &&
        ! $previous =~ $takes_value ]]; then
        mapfile -t COMPREPLY < <(compgen -W "$("$1" completions --jobs $which 2>/dev/null | cut -f 1)" -- "$2")
    elif [[ ! $start ]]; then
        [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}
        _gpulock "$1" "$2" "$previous"
    elif declare -F _command_offset >/dev/null; then
        _command_offset "$start"
    elif ((start == COMP_CWORD)); then
        # Without bash-completion: the command's name, and after it file names.
        mapfile -t COMPREPLY < <(compgen -c -- "$2")
    fi
}

complete -F _gpulock_or_command -o bashdefault -o default gpulock
