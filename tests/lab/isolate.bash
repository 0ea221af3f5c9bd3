# Sourced by the with-* scripts. It installs $packages if they are missing, and
# starts the script again as process 1 of private namespaces with only loopback.
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: ${0##*/} COMMAND..." >&2; exit 2; }
PATH=$PATH:/usr/sbin:/sbin

if [ $$ != 1 ] || [ "$1" != --inside ]; then
    if [ "$(dpkg-query -Wf '${db:Status-Status}\n' "${packages[@]}" 2>&1 | sort -u)" != installed ]; then
        (
            policy=/usr/sbin/policy-rc.d  # keeps packages from starting daemons
            if [ ! -e $policy ]; then
                trap 'rm -f $policy' EXIT
                printf '#!/bin/sh\nexit 101\n' >$policy; chmod +x $policy
            fi
            apt-get update -qq
            DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${packages[@]}"
        ) </dev/null >&2
    fi
    # No exec: unshare does not die of SIGTERM, but this shell does and takes it along.
    setpriv --pdeathsig KILL unshare --net --uts --ipc --pid --mount-proc --kill-child \
        bash "$0" --inside "$@"
    exit
fi
shift

ip link set lo up
