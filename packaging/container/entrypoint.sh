#!/bin/sh
# The image's entry point. Flags are for the server, and anything else is a command of its own.
# Either replaces this shell, so that it gets the container's signals.
case ${1-} in
'' | -*) exec windrow "$@" ;;
*) exec "$@" ;;
esac
