# Sourced by tests/run, after deploy/setup.sh: other people's programs that the tests run.

# Debian starts a server as it installs it, on every interface. The tests run their own, on loopback.
install_servers() {
  local server as_root=()
  ((EUID == 0)) || as_root=(sudo)
  for server in "$@"; do
    PATH=$PATH:/usr/sbin command -v "$server" >/dev/null && continue
    install_packages "$server"
    [[ ! -d /run/systemd/system ]] || "${as_root[@]}" systemctl disable --now "$server"
  done
}
