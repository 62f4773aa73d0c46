# Sourced by the other scripts: installs the project into .venv on first use, and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || python3 -m venv .venv
. .venv/bin/activate
if ! python -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ("tvm", "xdist", "tilelang.runtime._launcher"))))' 2>/dev/null; then
  echo "Installing tilelang into .venv ..." >&2
  pip install --quiet torch==2.13.0
  pip install --quiet --editable '.[test]'
fi
