# Prints the workflow's table without fsdispatch, one sample after another.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bwa index -p "$work/genes" data/genes.fa
names=() counts=()
while IFS=, read -r sample _ r1 r2; do
    bwa mem "$work/genes" "$r1" "$r2" | samtools sort -o "$work/$sample.bam"
    samtools index "$work/$sample.bam"
    bash count.sh "$work/$sample.bam" 20 > "$work/$sample.tsv"
    names+=("$sample") counts+=("$work/$sample.tsv")
done < <(tail -n +2 samples.csv | sort -V)
bash table.sh "${names[@]}" -- "${counts[@]}"
