# Usage: count.sh BAM QUALITY. Prints each gene with its number of proper pairs.
set -euo pipefail
samtools idxstats "$1" | cut -f 1 | grep -v '^\*$' | while read -r gene; do
    pairs=$(samtools view -c -f 0x42 -F 0x900 -q "$2" "$1" "$gene")
    printf '%s\t%s\n' "$gene" "$pairs"
done
