# shellcheck shell=bash
# What outlives a reboot: a record and a limit for each drive, and the unit that reads the records.
#
# Nothing here binds by address alone, as a udev rule or a module's option would. After a reboot an
# address may hold another drive, so the kernel's driver gets each one first, and `boot` checks it.

RECORDS=/var/lib/windrow-hw-setup
UNIT=/etc/systemd/system/windrow-hw-setup.service
UNIT_LINK=/etc/systemd/system/multi-user.target.wants/windrow-hw-setup.service
PACKAGED=/usr/share/windrow/hw-setup
# A checkout may move, and its owner should not choose what root runs at the next boot.
COPY=/usr/local/lib/windrow-hw-setup

# The drives that have a record or a claim.
known_drives() {
    local file
    for file in {"$RECORDS","$CLAIMS"}/*.[0-7]; do
        echo "${file##*/}"
    done | sort -u
}

limits_file() {
    echo "/etc/security/limits.d/windrow-$1.conf"
}

# remember ADDRESS DRIVER USER PAGES
remember() {
    local address=$1 driver=$2 user=$3 pages=$4 other
    local -A claim record
    read_record "$CLAIMS/$address" claim ||
        claim=([model]=$(controller_value "$address" model) [serial]=$(controller_value "$address" serial))
    # A drive that has moved is no longer expected where it was.
    for other in $(known_drives); do
        if [[ $other != "$address" ]] && ! is_claimed "$other" && read_record "$RECORDS/$other" record &&
            [[ ${record[model]} == "${claim[model]}" && ${record[serial]} == "${claim[serial]}" ]]; then
            forget "$other"
        fi
    done
    put "$RECORDS/$address" "model=${claim[model]}
serial=${claim[serial]}
disks=${claim[disks]-}
driver=$driver
user=$user
pages=$pages"
    put "$(limits_file "$address")" "# vfio and io_uring lock the buffers of the drive at $address.
# \`windrow-hw-setup undo\` removes this file.
$user - memlock unlimited"
}

forget() {
    remove "$RECORDS/$1"
    remove "$(limits_file "$1")"
}

is_copied() {
    cmp -s "$TOOL" "$COPY/${TOOL##*/}" && diff -rq "$HERE/lib" "$COPY/lib" &>/dev/null
}

copy_tool() {
    rm -rf "$COPY" && mkdir -p "$COPY" && cp -r --no-preserve=all "$HERE/lib" "$COPY" &&
        install "$TOOL" "$COPY"
}

link_unit() {
    mkdir -p "${UNIT_LINK%/*}" && ln -s "$UNIT" "$UNIT_LINK"
}

has_systemd() {
    [[ -d /run/systemd/system ]]
}

install_unit() {
    local home=$PACKAGED before=$CHANGES
    if [[ $HERE != "$PACKAGED" ]]; then
        home=$COPY
        is_copied || act "copy this tool to $COPY" copy_tool
    fi
    put "$UNIT" "# \`windrow-hw-setup undo\` removes this file.
[Unit]
Description=NVMe drives for windrow
Documentation=man:windrow-hw-setup(8)
After=local-fs.target swap.target systemd-udev-trigger.service nss-user-lookup.target
Before=windrow.service

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=$home/${TOOL##*/} boot

[Install]
WantedBy=multi-user.target"
    [[ -L $UNIT_LINK ]] || act "enable ${UNIT##*/}" link_unit
    if ! has_systemd; then
        warn "systemd is not running; have each boot run \`$home/${TOOL##*/} boot\`"
    elif ((!DRY_RUN && CHANGES > before)); then
        systemctl daemon-reload
    fi
}

remove_unit() {
    local had_unit=0
    if [[ -f $UNIT ]] && ((!DRY_RUN)) && has_systemd; then
        had_unit=1
        # Stopping waits for a run of the unit, which may be waiting for this run's lock.
        systemctl stop --no-block "${UNIT##*/}"
        systemctl reset-failed "${UNIT##*/}" 2>/dev/null || true
    fi
    remove "$UNIT_LINK"
    remove "$UNIT"
    remove "$COPY"
    remove "$RECORDS"
    ((!had_unit)) || systemctl daemon-reload
}

flush_changes() {
    ((DRY_RUN || !CHANGES)) || sync --file-system /etc /var/lib /usr/local
}
