# shellcheck shell=bash
# Why a drive may not be taken. Each check prints the cause and the way out, or nothing, and
# changes nothing. A check that cannot be made is a cause.

# The first process that has a device open, as "NAME (process ID)".
opener_of() {
    local found
    found=$(find /proc/[0-9]*/fd -maxdepth 1 -lname "$1" -print -quit 2>/dev/null) || true
    [[ $found =~ ^/proc/([0-9]+)/ ]] || return 0
    echo "$(value_of "/proc/${BASH_REMATCH[1]}/comm") (process ${BASH_REMATCH[1]})"
}

# Who uses a disk or a partition.
use_fault() {
    local device=/dev/$1 number id place rest found
    number=$(value_of "/sys/class/block/$1/dev")
    while read -r _ _ id _ place rest; do
        # btrfs shows a number of its own, so the source counts too.
        if [[ $id == "$number" || $rest == *" $device "* ]]; then
            echo "$device is mounted on $place; unmount it, or choose another drive"
            return
        fi
    done </proc/self/mountinfo
    if grep -qs "^$device " /proc/swaps; then
        echo "$device is swap space; run \`swapoff $device\`, or choose another drive"
        return
    fi
    for found in "/sys/class/block/$1"/holders/*; do
        echo "$device is part of ${found##*/} (LVM, RAID or encryption; see \`lsblk $device\`);" \
            "take it out of that, or choose another drive"
        return
    done
    for found in /sys/class/block/loop*/loop/backing_file; do
        [[ $(value_of "$found") == "$device" ]] || continue
        echo "$device is under a loop device (see \`losetup\`); detach that, or choose another drive"
        return
    done
    found=$(opener_of "$device")
    [[ -z $found ]] || echo "$device is open in $found; stop that, or choose another drive"
}

# The kernel refuses an exclusive open whoever the holder is: a mount in another namespace, ZFS, or
# a storage target. No tool in util-linux makes one without opening for writing too.
claim_fault() {
    local cause
    cause=$(perl -MFcntl -e 'sysopen(F, $ARGV[0], O_RDONLY | O_EXCL) or die "$!\n"' "/dev/$1" 2>&1) ||
        echo "/dev/$1 cannot be had alone ($cause); stop what holds it, such as a container" \
            "that mounts it, or choose another drive"
}

# A store is no signature. A signature beside one counts: mdadm and fdisk leave its roots in place.
content_fault() {
    local device=/dev/$1 found
    if ! found=$(wipefs --noheadings --output TYPE "$device" 2>&1); then
        echo "$device cannot be read ($found); look at \`dmesg\`, or choose another drive"
    elif [[ $found ]]; then
        found=$(sort -u <<<"$found")
        echo "$device holds data (${found//$'\n'/, }); if that is not needed, erase it with" \
            "\`wipefs --all $device\`"
    elif [[ $(partitions_of "$1") ]]; then
        echo "$device has partitions; if they are gone, run \`blockdev --rereadpt $device\`"
    fi
}

disk_fault() {
    local name fault
    for name in $(partitions_of "$1") "$1"; do
        fault=$(use_fault "$name")
        [[ -z $fault ]] || { echo "$fault" && return; }
    done
    fault=$(claim_fault "$1")
    echo "${fault:-$(content_fault "$1")}"
}

# What stands against a drive with either driver.
drive_fault() {
    local address=$1 driver disks disk fault
    if ! is_nvme "$address"; then
        echo "there is no NVMe drive at this address; \`windrow-hw-setup list\` shows where they are"
        return
    fi
    driver=$(driver_of "$address")
    if [[ $driver != nvme ]]; then
        echo "it is bound to ${driver:-no driver}, so what it holds cannot be checked; bind it to" \
            "nvme first, as \`driverctl unset-override $address\` does"
        return
    fi
    disks=$(disks_of "$address")
    [[ $disks ]] || echo "it has no namespace; make one with \`nvme create-ns\`, or look at \`dmesg\`"
    for disk in $disks; do
        fault=$(disk_fault "$disk")
        [[ -z $fault ]] || { echo "$fault" && return; }
    done
}

# vfio_fault ADDRESS CHOSEN...: what stands against vfio-pci, which takes whole IOMMU groups.
vfio_fault() {
    local address=$1 chosen=" ${*:2} " other driver disk paths
    if [[ ! -e $PCI/$address/iommu_group ]]; then
        echo "it is behind no IOMMU; turn VT-d or AMD-Vi on in the firmware and boot with" \
            "intel_iommu=on, or use --kernel"
        return
    fi
    for other in $(neighbours_of "$address"); do
        driver=$(driver_of "$other")
        [[ $driver != @(|pcieport|pci-stub) && $chosen != *" $other "* ]] || continue
        [[ $driver != vfio-pci ]] || ! is_claimed "$other" || continue
        echo "its IOMMU group $(group_of "$address") also holds $other, which $driver drives;" \
            "set up both if that is a drive, move this one to another slot, or use --kernel"
        return
    done
    for disk in $(disks_of "$address"); do
        paths=(/sys/class/block/"${disk%n*}"c+([0-9])n"${disk##*n}")
        ((${#paths[@]} > 1)) || continue
        echo "the kernel also reaches /dev/$disk through another controller; detach the" \
            "namespace from that one, or use --kernel"
        return
    done
}

# Who has a drive that is set up.
owner_fault() {
    local node=$1 opener
    opener=$(opener_of "$node")
    # A group opens only once at a time, which also finds a user that /proc does not show.
    if [[ -z $opener && -c $node ]] && ! (: <"$node") 2>/dev/null; then
        opener="another process"
    fi
    [[ -z $opener ]] ||
        echo "$opener has $node open; stop it first, as \`systemctl stop windrow\` does the service"
}

# Either root may be the sound one.
holds_store() {
    local block
    for block in 0 1; do
        cmp -s -n 8 -i "$((block * 4096)):0" "/dev/$1" <(printf 'windrow\0') && return
    done
    return 1
}
