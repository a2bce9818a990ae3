# shellcheck shell=bash
_windrow_hw_setup() {
    local word=${COMP_WORDS[COMP_CWORD]} choices
    case ${COMP_WORDS[COMP_CWORD - 1]} in
    --user) choices=$(compgen -u) ;;
    --threads | --huge-pages) choices= ;;
    *)
        case $COMP_CWORD:${COMP_WORDS[1]} in
        1:*) choices='list setup undo boot --help' ;;
        *:setup) choices="--dry-run --user --kernel --threads --huge-pages $(compgen -G '/dev/nvme*n?')" ;;
        *:undo | *:boot) choices=--dry-run ;;
        esac
        ;;
    esac
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}
complete -F _windrow_hw_setup windrow-hw-setup
