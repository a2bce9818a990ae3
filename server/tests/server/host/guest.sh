# shellcheck shell=bash
# What the scripts of the tests call, inside the guest.

# disk SERIAL: the kernel numbers drives as it happens to find them.
disk() {
    realpath -e "/dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_$1"
}

# drivers ADDRESS...
drivers() {
    local address
    for address; do
        basename "$(readlink "/sys/bus/pci/devices/$address/driver")"
    done | xargs
}

# By NUMA node.
huge_pages() {
    cat /sys/devices/system/node/node?/hugepages/hugepages-2048kB/nr_hugepages | xargs
}

# All that hw-setup could change.
host_state() (
    shopt -s nullglob
    grep -H . /sys/devices/system/node/node?/hugepages/hugepages-2048kB/nr_hugepages \
        /sys/bus/pci/devices/*/driver_override /etc/group /etc/security/limits.d/*
    find /sys/bus/pci/devices/*/driver /dev/vfio/[0-9]* -maxdepth 0 -printf '%p %l %u:%g %m\n'
    stat -c '%F %U:%G %a' /dev/null /dev/nvme* | sort
    printf '%s\n' /etc/systemd/system/{,*/}* /{etc,run}/udev/rules.d/* /usr/local/lib/* \
        /{run,var/lib}/windrow-*{,/*} /var/tmp/spdk*
)

# as USER SCRIPT: through PAM, as a login goes.
as() {
    su --login "$1" --command "$2"
}

# Sends its input to the server, and prints the replies.
ask() {
    { cat && echo quit; } | sed 's/$/\r/' | nc 127.0.0.1 11211 | tr -d '\r'
}

stat_of() {
    ask <<<stats | sed -n "s/^STAT $1 //p"
}

# items FORMAT LABEL: a key's number and its value of 1000 bytes fill in the format.
items() {
    awk -v format="$1" -v label="$2" 'BEGIN {
        for (n = 0; n < 500; n++) {
            value = ""
            while (length(value) < 1000) value = value label n
            printf format, n, substr(value, 1, 1000)
        }
    }'
}

store_items() {
    [[ $(items 'set k%d 0 0 1000\n%s\n' "$1" | ask | grep -cx STORED) == 500 ]]
}

check_items() {
    cmp <(seq -f 'get k%g' 0 499 | ask) <(items 'VALUE k%d 0 1000\n%s\nEND\n' "$1")
}

# serve FLAG...: restarts the service with these in its file.
serve() {
    printf '%s\n' '-m 128 --durability always' "$*" >/etc/windrow.conf
    sync /etc/windrow.conf
    systemctl restart windrow
}

# await COMMAND...
await() {
    local deadline=$((SECONDS + 240))
    until "$@"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.5
    done
}
