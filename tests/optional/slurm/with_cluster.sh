#!/usr/bin/env bash
# Runs a command beside a Slurm of two nodes with two CPUs each. Needs root.
# The daemons live in network and process namespaces of their own: nothing is reachable from
# outside, and all of it ends with the command.
set -euo pipefail

if [ $$ != 1 ]; then
  if ! command -v slurmctld slurmd sbatch munged ip | wc -l | grep -qx 5; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
      slurmctld slurmd slurm-client munge iproute2
  fi
  exec unshare --net --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi

state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
chmod 755 "$state"
mkdir "$state/bin"
export SLURM_CONF=$state/slurm.conf PATH=$state/bin:$PATH GLOO_SOCKET_IFNAME=lo

ip link set lo up
ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, the resolver finds no IPv4

# A requeued job waits until its credential has expired, which by default takes two minutes.
{
  printf '%s\n' ClusterName=test SlurmUser=root MailProg=/bin/true MpiDefault=none KillWait=10 \
    "SlurmctldHost=$(hostname -s)(127.0.0.1)" "AuthInfo=socket=$state/munge,cred_expire=10" \
    "StateSaveLocation=$state" "SlurmdSpoolDir=$state/%n" \
    "SlurmctldPidFile=$state/controller.pid" "SlurmdPidFile=$state/%n.pid" \
    "SlurmctldLogFile=$state/controller.log" "SlurmdLogFile=$state/%n.log" \
    ProctrackType=proctrack/linuxproc TaskPlugin=task/none SlurmdParameters=config_overrides \
    SelectType=select/cons_tres SelectTypeParameters=CR_CPU \
    PreemptType=preempt/partition_prio PreemptMode=REQUEUE \
    SchedulerParameters=batch_sched_delay=0,sched_interval=1
  for number in 1 2; do
    mkdir "$state/node$number"
    echo "NodeName=node$number NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=1700$number CPUs=2 RealMemory=8000"
  done
  echo "PartitionName=all Nodes=ALL Default=YES State=UP"
  echo "PartitionName=graceful Nodes=ALL GraceTime=10"
  echo "PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF"
} > "$SLURM_CONF"

# submitit asks the accounting database how jobs ended. This cluster has none, and the queue knows too.
printf '%s\n' '#!/bin/sh' "squeue -r -t all -o '%i|%T|%N' | sed '1s/.*/JobID|State|NodeList/'" > "$state/bin/sacct"
chmod +x "$state/bin/sacct"

mungekey --keyfile="$state/key"
munged --key-file="$state/key" --socket="$state/munge" \
  --pid-file="$state/munge.pid" --log-file="$state/munge.log" --seed-file="$state/seed"
slurmctld
slurmd -N node1
slurmd -N node2
if ! timeout 60 srun --nodes=2 true; then
  tail "$state"/*.log
  exit 1
fi

"$@"
