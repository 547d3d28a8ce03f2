# shellcheck shell=bash
# One server at a time for a suite's script, which sets $sconce and $suites.
log=$(mktemp)
server=
# A command that runs the binary, if any.
launcher=()
# Which of the oracle's checks to run, if not all.
groups=()
mtp=(--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}')

stop() {
  [[ -z $server ]] || { kill "$server" && wait "$server"; } || true
  server=
}
trap 'status=$?; stop; ((status == 0)) || tail -n 20 "$log"; rm -f "$log"' EXIT

# Starts a server on a free port, and sets $url.
start() {
  stop
  echo "==" "${launcher[@]:1}" "sconce serve $*"
  : >"$log"
  "${launcher[@]}" "$sconce" serve "$@" --host 127.0.0.1 --port 0 >>"$log" 2>&1 &
  server=$!
  until url=$(grep -om1 'http://127.0.0.1:[0-9]*' "$log"); do
    kill -0 "$server"
    sleep 0.1
  done
}

# usage: oracle CHECKPOINT TOLERANCE [OPTION...]
oracle() {
  python "$suites/oracle/check.py" "$1" --base-url "$url" --tolerance "$2" "${groups[@]}" "${@:3}" | grep -v '^ok'
}

# usage: start_as_oracle_says CHECKPOINT [FLAG...]
start_as_oracle_says() {
  local own
  mapfile -t own < <(python "$suites/oracle/check.py" "$1" --serve-args | grep .)
  start "$@" "${own[@]}"
}
