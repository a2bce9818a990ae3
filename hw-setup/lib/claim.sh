# shellcheck shell=bash
# Taking a drive until the host stops: its huge pages, its driver and its device node.
#
# A claim records what was there before. It is written ahead of the driver's change, so a run that
# was cut short can be repeated or undone.

CLAIMS=/run/windrow-hw-setup
# The package's, through which the service reaches a drive whatever --user is.
SERVICE_GROUP=windrow

is_claimed() {
    [[ -f $CLAIMS/$1 ]]
}

claim_value() {
    local -A claim
    ! read_record "$CLAIMS/$1" claim || echo "${claim[$2]-}"
}

# The last line for a field counts.
note() {
    ((DRY_RUN)) || { mkdir -p "$CLAIMS" && printf '%s\n' "${@:2}" >>"$CLAIMS/$1"; }
}

# Whether a drive is still as it was claimed: it may since have been unbound, or swapped.
is_held() {
    local -A claim
    read_record "$CLAIMS/$1" claim && [[ $(driver_of "$1") == "${claim[driver]}" ]] &&
        [[ ${claim[driver]} == vfio-pci || $(controller_value "$1" serial) == "${claim[serial]}" ]]
}

# The file through which windrow reaches a drive: node_for ADDRESS DRIVER.
node_for() {
    local disks
    if [[ $2 == vfio-pci ]]; then
        echo "/dev/vfio/$(group_of "$1")"
    else
        disks=$(disks_of "$1" | sort -V)
        echo "/dev/${disks%%$'\n'*}"
    fi
}

rule_file() {
    echo "/run/udev/rules.d/99-windrow-$1.rules"
}

# rebind ADDRESS OVERRIDE: an empty override lets the kernel choose.
rebind() {
    echo "$2" >"$PCI/$1/driver_override" || return 1
    [[ ! -e $PCI/$1/driver ]] || echo "$1" >"$PCI/$1/driver/unbind" || return 1
    echo "$1" >/sys/bus/pci/drivers_probe
}

bind_vfio() {
    [[ -d /sys/bus/pci/drivers/vfio-pci ]] || modprobe vfio-pci || return 1
    rebind "$1" vfio-pci || return 1
    settle
    [[ $(driver_of "$1") == vfio-pci ]] || { warn "vfio-pci refused $1; see \`dmesg\`" && return 1; }
}

# Brings the count of the pages that a drive has added to COUNT.
hold_pages() {
    local address=$1 count=$2 held pool place=''
    held=$(claim_value "$address" pages)
    ((count != ${held:=0})) || return 0
    pool=$(claim_value "$address" pool)
    pool=${pool:-$(pool_of "$address")}
    [[ ! $pool =~ /node([0-9]+)/ ]] || place=" on NUMA node ${BASH_REMATCH[1]}"
    if ((count > held)); then
        act "reserve $((count - held)) huge pages of 2 MiB$place" resize_pool "$pool" $((count - held))
    else
        act "free $((held - count)) huge pages of 2 MiB$place" resize_pool "$pool" $((count - held))
    fi
    note "$address" "pages=$count" "pool=$pool"
}

# SPDK leaves this behind when it is killed, and then no other user can take it.
remove_spdk_lock() {
    [[ $(owner_fault "$2") ]] || remove "/var/tmp/spdk_pci_lock_$1"
}

# set_access NODE OWNER:GROUP:MODE
set_access() {
    chown "${2%:*}" "$1" && chmod "${2##*:}" "$1"
}

grant_access() {
    local address=$1 node=$2 user=$3 group=root wwid
    ! getent group "$SERVICE_GROUP" >/dev/null || group=$SERVICE_GROUP
    # udev gives a disk back to the group `disk` whenever a writer closes it.
    if [[ -b $node ]] && has_udev; then
        wwid=$(value_of "/sys/class/block/${node##*/}/wwid")
        put "$(rule_file "$address")" "KERNEL==\"${node##*/}\", \
ATTR{wwid}==\"${wwid//[^[:alnum:].-]/?}\", OWNER=\"$user\", GROUP=\"$group\", MODE=\"0660\""
        ((DRY_RUN)) || udevadm control --reload
    fi
    [[ -e $node && $(stat -c %U:%G:%a "$node") == "$user:$group:660" ]] ||
        act "give $node to $user:$group" set_access "$node" "$user:$group:660"
}

# Notes a drive that has passed the checks. Only the kernel's driver can tell what it is.
open_claim() {
    local address=$1 driver=$2 node override disks
    node=$(node_for "$address" "$driver")
    mapfile -t disks < <(disks_of "$address")
    if ! is_claimed "$address"; then
        override=$(value_of "$PCI/$address/driver_override")
        note "$address" "driver=$driver" "override=${override#(null)}"
        [[ $driver == vfio-pci ]] || note "$address" "access=$(stat -c %u:%g:%a "$node")"
    fi
    note "$address" "node=$node" "disks=${#disks[@]}" "bytes=$(bytes_of "$address")" \
        "model=$(controller_value "$address" model)" "serial=$(controller_value "$address" serial)"
}

# take ADDRESS DRIVER USER PAGES
take() {
    local address=$1 driver=$2 user=$3 pages=$4 node
    is_held "$address" || open_claim "$address" "$driver"
    node=$(node_for "$address" "$driver")
    hold_pages "$address" "$pages"
    if [[ $driver == vfio-pci ]]; then
        is_held "$address" || act "bind $address to vfio-pci" bind_vfio "$address"
        remove_spdk_lock "$address" "$node"
    fi
    grant_access "$address" "$node" "$user"
}

release() {
    local address=$1
    local -A claim
    read_record "$CLAIMS/$address" claim || return 0
    if [[ ${claim[driver]} == nvme ]]; then
        remove "$(rule_file "$address")"
        ((DRY_RUN)) || ! has_udev || udevadm control --reload
        ! is_held "$address" ||
            act "restore the owner of ${claim[node]}" set_access "${claim[node]}" "${claim[access]}"
    elif is_nvme "$address" && [[ $(driver_of "$address") != nvme ]]; then
        remove_spdk_lock "$address" "${claim[node]}"
        act "bind $address to nvme" rebind "$address" "${claim[override]}"
        ((DRY_RUN)) || await_disks "$address" "${claim[disks]}" ||
            warn "the kernel has not yet found the namespaces of $address; see \`dmesg\`"
    fi
    hold_pages "$address" 0
    ((DRY_RUN)) || { rm "$CLAIMS/$address" && rmdir --ignore-fail-on-non-empty "$CLAIMS"; }
}
