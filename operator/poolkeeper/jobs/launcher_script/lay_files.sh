# Writes the job's `files`, which arrive in pieces, into a working directory of the try's own.

_pk_lay() {
  [ -d "${1%/*}" ] || mkdir -p "${1%/*}" || return
  printf %s "$2" | base64 -d >>"$1"
}

if [ -n "${POOLKEEPER_PATH_0-}" ]; then
  _pk_do "make $_pk_dir/work" mkdir "$_pk_dir/work"
  cd "$_pk_dir/work"
  _pk_n=0
  while eval "_pk_name=\${POOLKEEPER_PATH_$_pk_n-} _pk_data=\${POOLKEEPER_DATA_$_pk_n-}"; [ -n "$_pk_name" ]; do
    unset "POOLKEEPER_PATH_$_pk_n" "POOLKEEPER_DATA_$_pk_n"
    _pk_do "write $_pk_name" _pk_lay "./$_pk_name" "$_pk_data"
    _pk_n=$((_pk_n + 1))
  done
  _pk_do "make the files executable" chmod -R 755 .
fi
