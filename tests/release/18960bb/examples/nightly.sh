#!/usr/bin/env bash
# Submits a sweep to Slurm as an array of shards, and a job that merges them into OUT/all.
# Prints the ids of the two. sbatch itself reads SBATCH_PARTITION, SBATCH_ACCOUNT and SBATCH_QOS.
set -euo pipefail

if [ $# -lt 2 ]; then
  echo "usage: $0 OUT ARGUMENTS_OF_MATRIX..." >&2
  exit 2
fi
out=$1
shift
: "${SHARDS:=8}" "${CPUS:=32}" "${MEMORY:=256G}" "${GPUS:=8}" "${MINUTES:=240}" "${PYTHON:=python}"
request=(--cpus-per-task="$CPUS" --mem="$MEMORY" --time="$MINUTES")
[ "$GPUS" = 0 ] || request+=(--gpus-per-node="$GPUS")
both=(--parsable --nodes=1 --requeue --open-mode=append)
mkdir -p "$out"

# A preempted shard starts again from the top, and resume=true keeps the cells that it had finished.
shards=$(sbatch "${both[@]}" "${request[@]}" --job-name=matrix --array="0-$((SHARDS - 1))" \
  --output="$out/log%a.txt" <<END
#!/usr/bin/env bash
shard=\$SLURM_ARRAY_TASK_ID
exec ${PYTHON@Q} -m matrix ${@@Q} shards=$SHARDS shard=\$shard out=${out@Q}/shard\$shard resume=true
END
)

# afterany: the cells of a shard that failed or was cancelled must show in the report too.
merge=$(sbatch "${both[@]}" --cpus-per-task=1 --mem=4G --time=30 --job-name=matrix-merge \
  --dependency="afterany:${shards%;*}" --output="$out/merge.txt" <<END
#!/usr/bin/env bash
exec ${PYTHON@Q} -m matrix.merge ${out@Q}/shard* --out ${out@Q}/all
END
)
echo "${shards%;*} ${merge%;*}"
