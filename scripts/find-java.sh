#!/usr/bin/env bash
# Finds Java 17 or 21, or installs it in JDK_FOLDER, and sets JAVA_HOME in SPARK_ENV_FILE, which Spark reads.
# Usage: scripts/find-java.sh JDK_FOLDER SPARK_ENV_FILE
set -euo pipefail
jdk=$1
spark_env=$2

# Prints the home of a `java` program, if Spark runs on it.
suitable_home() {
  local settings
  settings=$("$1" -XshowSettings:properties -version 2>&1) || return 1
  grep -Eq 'java\.specification\.version = (17|21)$' <<<"$settings" && sed -n 's/^ *java\.home = //p' <<<"$settings"
}

find_home() {
  local java
  for java in ${JAVA_HOME:+"$JAVA_HOME/bin/java"} java "$jdk"/{,lib/jvm/,Contents/Home/}bin/java \
    "${JVM_FOLDER:-/usr/lib/jvm}"/*/bin/java; do
    suitable_home "$java" && return
  done
  return 1
}

install_from_conda_forge() {
  local conda
  for conda in micromamba mamba conda; do
    command -v "$conda" >/dev/null || continue
    "$conda" create --quiet --yes --prefix "$jdk" --override-channels --channel conda-forge openjdk=17 && return
  done
  return 1
}

install_from_adoptium() {
  local os=linux arch=x64
  [[ $(uname) != Darwin ]] || os=mac
  [[ $(uname -m) == x86_64 ]] || arch=aarch64
  mkdir -p "$jdk"
  curl --fail --silent --location --connect-timeout 10 \
    "https://api.adoptium.net/v3/binary/latest/17/ga/$os/$arch/jre/hotspot/normal/eclipse" |
    tar -xz --strip-components 1 -C "$jdk" 2>/dev/null
}

install_command() {
  if command -v brew >/dev/null; then
    echo "brew install --cask temurin@17"
  elif command -v dnf >/dev/null; then
    echo "sudo dnf install java-21-openjdk-headless"
  else
    echo "sudo apt-get install openjdk-17-jre-headless"
  fi
}

if ! home=$(find_home); then
  echo "Spark needs Java 17 or 21, and there is none here: installing one in $jdk." >&2
  rm -rf "$jdk"
  install_from_conda_forge >&2 || install_from_adoptium || true
  if ! home=$(find_home); then
    echo "Java could not be downloaded. Install it, then try again: $(install_command)" >&2
    exit 2
  fi
fi
printf 'export JAVA_HOME=%q\n' "$home" >"$spark_env.$$"
# The file is replaced atomically, since another Spark may be reading it as it starts.
mv "$spark_env.$$" "$spark_env"
