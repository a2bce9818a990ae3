complete -c windrow-hw-setup -f
complete -c windrow-hw-setup -n __fish_use_subcommand -a 'list setup undo boot'
complete -c windrow-hw-setup -s h -l help -d 'Print help'
complete -c windrow-hw-setup -s n -l dry-run -d 'Say what would change, and change nothing'
set -l setup -c windrow-hw-setup -n '__fish_seen_subcommand_from setup'
complete $setup -a '(for drive in /dev/nvme*n*; echo $drive; end)'
complete $setup -l user -x -a '(__fish_complete_users)' -d 'Who may use the drives'
complete $setup -l kernel -d "Keep the kernel's driver"
complete $setup -l threads -x -d 'Reserve huge pages for this many cores'
complete $setup -l huge-pages -x -d 'Reserve this many pages for each drive'
