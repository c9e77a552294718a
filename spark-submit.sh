#!/usr/bin/env bash
# ./spark-submit.sh                                    scores a small sample and shows the results
# ./spark-submit.sh [Spark options] jobs/infer.py ...  submits that job
set -euo pipefail
root=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
"$root/scripts/setup.sh"

export PATH=$root/.venv/bin:$PATH
export PYSPARK_DRIVER_PYTHON=$root/.venv/bin/python
export PYSPARK_PYTHON=${PYSPARK_PYTHON:-$PYSPARK_DRIVER_PYTHON}
# Another installation's Spark would have neither the pinned version nor the Delta JARs.
unset SPARK_HOME
# These keep the JVM's optimizing compiler from taking a core while Spark starts. sparkhf.spark_session sets them too.
jvm_options="-XX:Tier4InvocationThreshold=100000 -XX:Tier4MinInvocationThreshold=20000"
jvm_options+=" -XX:Tier4CompileThreshold=300000 -XX:Tier4BackEdgeThreshold=400000 -XX:MetaspaceSize=512m"
export SPARK_SUBMIT_OPTS=${SPARK_SUBMIT_OPTS-$jvm_options}

if (($# == 0)); then
  export SPARK_LOCAL_IP=${SPARK_LOCAL_IP:-127.0.0.1}
  set -- --master 'local[*]' jobs/demo.py
fi
arguments=()
for argument; do
  # The project's own jobs and example settings can be named from any working directory.
  case $argument in
  jobs/*.py | conf/*) [[ -e $argument || ! -e $root/$argument ]] || argument=$root/$argument ;;
  esac
  arguments+=("$argument")
done
exec spark-submit "${arguments[@]}"
