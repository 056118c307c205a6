
# Once the cursor is in the command of `gpulock run`, completes as if the line began there.
_gpulock() {
    local takes_value='@TAKES_VALUE@'
    local i word in_run dashes MATCH MBEGIN MEND
    local -a match mbegin mend
    for ((i = 2; i <= CURRENT; i++)); do
        word=$words[i]
        if [[ -n $in_run && (-n $dashes || $word != -*) ]]; then
            compset -n $i
            _normal
            return
        elif [[ $word == -- ]]; then
            dashes=yes
        elif [[ $word =~ $takes_value ]]; then
            ((i++))
        elif [[ $word == run ]]; then
            in_run=yes
        elif [[ $word != -* ]]; then
            break
        fi
    done
    _gpulock_own "$@"
}

_gpulock_own() {
