# shellcheck shell=bash
# Huge pages of 2 MiB. A drive adds its own to those that the host has, and later takes as many away.

# The most that windrow asks for one drive, whatever its -m: 52 MiB for writes, recovery and the
# controller, and 10 MiB for each core's reads and queue.
pages_for() {
    local threads=$1
    if [[ -z $threads ]]; then
        threads=$(nproc --all)
        ((threads <= 16)) || threads=16
    fi
    echo $((26 + 5 * threads))
}

# The count of the pages on a drive's NUMA node, or else on the first node that has memory. They
# are not spread, as SPDK takes a drive's buffers in one piece from one node.
pool_of() {
    local nodes=/sys/devices/system/node pool
    for pool in "$nodes/node$(node_of "$1")" "$nodes"/node+([0-9]) /sys/kernel/mm; do
        ! grep -Eqs 'MemTotal: +[1-9]' "$pool/meminfo" || break
    done
    echo "$pool/hugepages/hugepages-2048kB/nr_hugepages"
}

# resize_pool POOL CHANGE: all of the change, or none. Pages in use are freed when their user ends.
resize_pool() {
    local pool=$1 change=$2 before wanted free_kib
    [[ -w $pool ]] || { warn "this kernel has no huge pages of 2 MiB; use --kernel" && return 1; }
    before=$(kept_pages "$pool")
    wanted=$((before + change > 0 ? before + change : 0))
    free_kib=$(sed -n 's/^MemAvailable: *\([0-9]*\).*/\1/p' /proc/meminfo)
    # The kernel would try, and leave the host without memory meanwhile.
    if ((change * 2048 > free_kib)); then
        warn "$change huge pages are more than the $((free_kib >> 10)) MiB of RAM that is" \
            "available; lower --threads or --huge-pages"
        return 1
    fi
    echo "$wanted" >"$pool" || return 1
    (($(kept_pages "$pool") < wanted)) || return 0
    { echo 1 >/proc/sys/vm/compact_memory; } 2>/dev/null || true
    echo "$wanted" >"$pool" || return 1
    (($(kept_pages "$pool") < wanted)) || return 0
    warn "the kernel found only $(($(kept_pages "$pool") - before)) of $change huge pages; free" \
        "some memory, reboot, or lower --threads or --huge-pages"
    echo "$before" >"$pool"
    return 1
}

# Surplus pages are counted in a pool, but go when they are freed.
kept_pages() {
    echo $(($(<"$1") - $(<"${1%/*}/surplus_hugepages")))
}
