# shellcheck shell=bash
# The four commands. Each checks all that it can before it changes anything.

REFUSALS=0
# Drives that this run has begun to take, which go back if it fails.
TAKEN=()

# refuse ADDRESS FAULT, if there is one.
refuse() {
    [[ $2 ]] || return 0
    warn "$1 is refused: $2"
    REFUSALS=$((REFUSALS + 1))
}

# This runs in a trap, where a bare `return` gives the status that set the trap off.
roll_back() {
    local address
    for address in "${TAKEN[@]}"; do
        release "$address"
    done
}

# What --device calls a drive.
device_name() {
    local node
    if [[ $2 == vfio-pci ]]; then
        echo "spdk:$1"
    else
        node=$(node_for "$1" nvme)
        stable_name "${node##*/}"
    fi
}

state_of() {
    local address=$1 fault disks state=usable
    if is_held "$address"; then
        echo "set up: --device $(device_name "$address" "$(driver_of "$address")")"
    elif ((EUID != 0)); then
        echo "unknown: only root can check it"
    elif fault=$(drive_fault "$address") && [[ $fault ]]; then
        echo "not usable: $fault"
    else
        mapfile -t disks < <(disks_of "$address")
        ! holds_store "${disks[0]}" || state="usable, and holds a windrow store"
        fault=$(vfio_fault "$address")
        echo "$state${fault:+; but not for SPDK, as $fault}"
    fi
}

list_drives() {
    local drives address disks model bytes driver group node
    local row='%-13s %-10s %6s  %-9s %-6s %-5s %s\n'
    drives=$(all_drives)
    [[ $drives ]] || { echo "There is no NVMe drive on the PCI bus." && return; }
    # shellcheck disable=SC2059 # The heading and the rows share a format.
    printf "$row" ADDRESS DEVICE SIZE DRIVER IOMMU NUMA MODEL
    for address in $drives; do
        disks=$(disks_of "$address") driver=$(driver_of "$address")
        group=$(group_of "$address") node=$(node_of "$address")
        if is_held "$address"; then
            model="$(claim_value "$address" model) ($(claim_value "$address" serial))"
            bytes=$(claim_value "$address" bytes)
        else
            model="$(controller_value "$address" model) ($(controller_value "$address" serial))"
            bytes=$(bytes_of "$address")
        fi
        disks=${disks//$'\n'/,} bytes=$(numfmt --to=iec "$bytes")
        # shellcheck disable=SC2059
        printf "$row" "$address" "${disks:--}" "${bytes/#0/-}" "${driver:--}" "${group:--}" \
            "${node:--}" "${model/# ()/-}"
        echo "  $(state_of "$address")"
    done
}

# set_up DRIVER USER PAGES DRIVE...
set_up() {
    local driver=$1 user=$2 pages=$3 name address addresses=() fault
    begin
    user=$(id -nu -- "$user" 2>/dev/null) ||
        die "there is no user '$2'; install windrow's package, or name a user with --user"
    for name in "${@:4}"; do
        address=$(address_of "$name")
        [[ " ${addresses[*]} " == *" $address "* ]] || addresses+=("$address")
    done
    for address in "${addresses[@]}"; do
        fault=''
        if is_claimed "$address" && [[ $(claim_value "$address" driver) != "$driver" ]]; then
            fault="it is set up for another driver; run \`windrow-hw-setup undo $address\` first"
        elif ! is_held "$address"; then
            fault=$(drive_fault "$address")
            [[ $fault || $driver == nvme ]] || fault=$(vfio_fault "$address" "${addresses[@]}")
        fi
        refuse "$address" "$fault"
    done
    ((!REFUSALS)) || die "nothing was changed"

    trap roll_back EXIT
    for address in "${addresses[@]}"; do
        is_claimed "$address" || TAKEN+=("$address")
        take "$address" "$driver" "$user" "$pages"
    done
    trap - EXIT
    for address in "${addresses[@]}"; do
        remember "$address" "$driver" "$user" "$pages"
    done
    install_unit
    flush_changes

    ((CHANGES)) || echo "Nothing needed changing."
    echo "For /etc/windrow.conf, or the command line:"
    for address in "${addresses[@]}"; do
        echo "  --device $(device_name "$address" "$driver")"
    done
    [[ $user == windrow ]] || echo "The limit on locked memory applies from the next login of $user."
}

undo() {
    local name address addresses=() known other fault
    begin
    known=$(known_drives)
    known=" ${known//$'\n'/ } "
    (($#)) || read -ra addresses <<<"$known"
    for name in "$@"; do
        address=$(address_of "$name")
        if [[ $known != *" $address "* ]]; then
            echo "$address is not set up."
        elif [[ " ${addresses[*]} " != *" $address "* ]]; then
            addresses+=("$address")
        fi
    done
    for address in "${addresses[@]}"; do
        is_held "$address" || continue
        fault=$(owner_fault "$(claim_value "$address" node)")
        for other in $(neighbours_of "$address"); do
            if [[ " ${addresses[*]} " != *" $other "* && $(claim_value "$other" driver) == vfio-pci ]]; then
                fault="it shares its IOMMU group with $other; undo both together"
            fi
        done
        refuse "$address" "$fault"
    done
    ((!REFUSALS)) || die "nothing was changed"

    for address in "${addresses[@]}"; do
        release "$address"
        forget "$address"
        known=${known/ $address / }
    done
    [[ ${known// /} ]] || remove_unit
    flush_changes
    ((CHANGES)) || echo "Nothing needed changing."
}

# What stands against the drive that is now at a recorded address.
boot_fault() {
    local address=$1 moved
    local -A record
    read_record "$RECORDS/$address" record
    local is_whole=1 drive="${record[model]} (${record[serial]})"
    await_disks "$address" "${record[disks]}" || is_whole=0
    moved=$(find_drive "${record[model]}" "${record[serial]}")
    if [[ $moved && $moved != *"$address"* ]]; then
        echo "$drive has moved to $moved; run \`windrow-hw-setup setup $moved\`, and change --device"
    elif [[ -z $moved && $(driver_of "$address") == @(nvme|) ]]; then
        echo "$drive is no longer there; set up its replacement, or run" \
            "\`windrow-hw-setup undo $address\`"
    elif [[ $moved ]] && ((!is_whole)); then
        echo "it has lost a namespace; see \`dmesg\`, and set it up again if that was meant"
    elif ! id -- "${record[user]}" &>/dev/null; then
        echo "its user ${record[user]} is gone; set it up again with --user"
    else
        drive_fault "$address"
    fi
}

# A drive that is refused does not hold the others back, as a cache serves without it.
boot() {
    local address fault sound=() for_vfio=()
    local -A record
    begin
    for address in $(known_drives); do
        read_record "$RECORDS/$address" record || continue
        fault=''
        is_held "$address" || fault=$(boot_fault "$address")
        refuse "$address" "$fault"
        [[ $fault ]] || sound+=("$address")
        [[ $fault || ${record[driver]} == nvme ]] || for_vfio+=("$address")
    done
    for address in "${sound[@]}"; do
        read_record "$RECORDS/$address" record
        fault=''
        [[ ${record[driver]} == nvme ]] || fault=$(vfio_fault "$address" "${for_vfio[@]}")
        refuse "$address" "$fault"
        [[ -z $fault ]] || continue
        # A shell of its own, so that a failure ends only this drive's turn.
        (
            is_claimed "$address" || TAKEN=("$address")
            trap roll_back EXIT
            take "$address" "${record[driver]}" "${record[user]}" "${record[pages]}"
            trap - EXIT
        ) &
        wait $! || REFUSALS=$((REFUSALS + 1))
    done
    ((!REFUSALS))
}
