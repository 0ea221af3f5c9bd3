# Usage: table.sh NAME... -- COUNTS... Prints a table with one column for each name.
set -euo pipefail
printf gene
while [ "$1" != -- ]; do
    printf '\t%s' "$1"
    shift
done
shift
echo
awk -F '\t' '{ row[FNR] = (NR == FNR ? $1 : row[FNR]) FS $2 }
    END { for (n = 1; n <= FNR; n++) print row[n] }' "$@"
