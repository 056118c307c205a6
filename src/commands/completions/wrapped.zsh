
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
        elif [[ $word == (run|submit) ]]; then
            in_run=yes
        elif [[ $word == (wait|cancel|extend|release|jobs|logs|rerun) && $i -lt $CURRENT && $PREFIX != -* &&
            $words[CURRENT-1] != --format && ! $words[CURRENT-1] =~ $takes_value ]]; then
            local which=
            [[ $word == (jobs|logs|rerun) ]] && which=--submitted
            [[ $word == cancel ]] && which=--bookings
            local -a mine=(${${(f)"$($words[1] completions --jobs $which 2>/dev/null)"}/$'\t'/:})
            _describe job mine
            return
        elif [[ $word != -* ]]; then
            break
        fi
    done
    _gpulock_own "$@"
}

_gpulock_own() {
