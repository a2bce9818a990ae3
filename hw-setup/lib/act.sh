# shellcheck shell=bash
# Making changes, or in a dry run only naming them.

DRY_RUN=0
CHANGES=0

warn() {
    echo "windrow-hw-setup: $*" >&2
}

die() {
    warn "$@"
    exit 1
}

# Only root sees who uses a drive, so a dry run needs it too.
begin() {
    ((EUID == 0)) || die "only root can check and change drives; run this with sudo"
    # One run at a time. Nobody else can open this file, and opening it changes nothing.
    exec 9>>/sys/bus/pci/drivers_probe
    flock 9
    settle
}

# act DESCRIPTION COMMAND...
act() {
    CHANGES=$((CHANGES + 1))
    if ((DRY_RUN)); then
        echo "would $1"
    else
        echo "$1"
        "${@:2}" || die "could not $1; mend the cause above, and run this again"
    fi
}

# Writes a file whole or not at all, whenever the power goes.
replace_file() {
    mkdir -p "${1%/*}" && printf '%s\n' "$2" >"$1.new" && sync "$1.new" && mv "$1.new" "$1"
}

# put FILE TEXT, unless it holds that already.
put() {
    [[ -f $1 && $(<"$1") == "$2" ]] || act "write $1" replace_file "$1" "$2"
}

remove() {
    [[ ! -e $1 && ! -L $1 ]] || act "remove $1" rm -r "$1"
}

# A record is a file with a line `NAME=VALUE` for each field. This reads one into an array.
read_record() {
    local -n fields=$2
    local name value
    fields=()
    [[ -f $1 ]] || return 1
    while IFS='=' read -r name value; do
        # shellcheck disable=SC2034 # It is the caller's array.
        [[ -z $name ]] || fields["$name"]=$value
    done <"$1"
}

has_udev() {
    [[ -S /run/udev/control ]]
}

# udev opens a new device to probe it, and sets its permissions.
settle() {
    ! has_udev || udevadm settle --timeout=30 || true
}
