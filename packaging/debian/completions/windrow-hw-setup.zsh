#compdef windrow-hw-setup
_arguments \
    '(-n --dry-run)'{-n,--dry-run}'[say what would change, and change nothing]' \
    '--user[who may use the drives, besides the service]:user:_users' \
    '--kernel[keep the driver of the kernel]' \
    '--threads[reserve huge pages for this many cores]:count:' \
    '--huge-pages[reserve this many pages for each drive]:count:' \
    '(- *)'{-h,--help}'[print help]' \
    '1:command:(list setup undo boot)' \
    '*:drive:compadd /dev/nvme<->n<->(N)'
