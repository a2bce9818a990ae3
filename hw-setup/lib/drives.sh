# shellcheck shell=bash
# What the kernel says of NVMe drives. A drive is named by its PCI address.

PCI=/sys/bus/pci/devices
NVME_CLASS=0x010802

# The first line of a file, without padding. An absent file is empty.
value_of() {
    local value=''
    { read -r value <"$1"; } 2>/dev/null || true
    echo "$value"
}

# The name of the folder that a link leads to, if there is one.
link_name() {
    (! cd -P "$1" 2>/dev/null || echo "${PWD##*/}")
}

is_nvme() {
    local class
    [[ -e $PCI/$1/class ]] && read -r class <"$PCI/$1/class" && [[ $class == "$NVME_CLASS" ]]
}

all_drives() {
    local folder
    for folder in "$PCI"/*; do
        ! is_nvme "${folder##*/}" || echo "${folder##*/}"
    done
}

driver_of() {
    link_name "$PCI/$1/driver"
}

group_of() {
    link_name "$PCI/$1/iommu_group"
}

# The other devices in a drive's IOMMU group.
neighbours_of() {
    local folder
    for folder in "$PCI/$1"/iommu_group/devices/*; do
        [[ ${folder##*/} == "$1" ]] || echo "${folder##*/}"
    done
}

# Empty where the firmware names none.
node_of() {
    local node
    node=$(value_of "$PCI/$1/numa_node")
    [[ $node == -1 ]] || echo "$node"
}

# The controller's model, serial or state. Only the kernel's driver tells these.
controller_value() {
    local file
    for file in "$PCI/$1"/nvme/nvme*/"$2"; do
        value_of "$file"
    done
}

# The drive's namespaces, as /dev names them. With native multipath the controller holds a hidden
# path, nvme0c1n2, and what is mounted is the subsystem's nvme0n2.
disks_of() {
    local folder name
    for folder in "$PCI/$1"/nvme/nvme*/nvme+([0-9])?(c+([0-9]))n+([0-9]); do
        name=${folder##*/}
        echo "${name/c+([0-9])/}"
    done
}

partitions_of() {
    local folder
    for folder in "/sys/class/block/$1/$1"p+([0-9]); do
        echo "${folder##*/}"
    done
}

bytes_of() {
    local disk sectors bytes=0
    for disk in $(disks_of "$1"); do
        sectors=$(value_of "/sys/class/block/$disk/size")
        bytes=$((bytes + ${sectors:-0} * 512))
    done
    echo "$bytes"
}

# A name for a disk that survives a reboot, if udev has made one.
stable_name() {
    local link
    for link in /dev/disk/by-id/nvme-!(eui.*|nvme.*|uuid.*) /dev/disk/by-id/nvme-*; do
        [[ ! $link -ef /dev/$1 ]] || { echo "$link" && return; }
    done
    echo "/dev/$1"
}

# The PCI address for any of a drive's names.
address_of() {
    local name=${1#spdk:} address
    if [[ $name =~ ^([[:xdigit:]]{4,}:)?[[:xdigit:]]{2}:[[:xdigit:]]{2}\.[0-7]$ ]]; then
        [[ ${BASH_REMATCH[1]} ]] || name=0000:$name
        echo "${name,,}"
        return
    fi
    [[ $name != /* ]] || name=$(realpath -m "$name")
    name=${name#/dev/}
    if [[ $name == nvme+([0-9])?(n+([0-9])) ]]; then
        for address in $(all_drives); do
            if [[ -e $PCI/$address/nvme/$name ]] || disks_of "$address" | grep -xF "$name" >/dev/null; then
                echo "$address"
                return
            fi
        done
    fi
    die "$1 is not a whole NVMe drive on the PCI bus; \`windrow-hw-setup list\` shows those"
}

# Where the drive with this model and serial is, among those that the kernel drives.
find_drive() {
    local address
    for address in $(all_drives); do
        if [[ $(controller_value "$address" serial) == "$2" &&
            $(controller_value "$address" model) == "$1" ]]; then
            echo "$address"
        fi
    done
}

# The kernel finds a controller's namespaces in the background. This waits for COUNT of them.
await_disks() {
    local address=$1 count=$2 deadline=$((SECONDS + 60)) disks
    while ((SECONDS < deadline)) && is_nvme "$address"; do
        mapfile -t disks < <(disks_of "$address")
        if ((${#disks[@]} >= count)) && [[ -b /dev/${disks[-1]} ]]; then
            settle
            return 0
        fi
        sleep 0.2
    done
    return 1
}
