# A mount that has failed leaves an ordinary folder in its place, and whatever is written there goes with the node.
# POOLKEEPER_PROOF is a path that only the real storage has, or FUSE where the operator could not write one.

_pk_storage=${POOLKEEPER_STORAGE-}
_pk_proof=${POOLKEEPER_PROOF-}
unset POOLKEEPER_STORAGE POOLKEEPER_PROOF

_pk_prove_storage() {
  case $_pk_proof in
    "") return 0;;
    FUSE) [ "$(stat -f -c %t "$_pk_storage" 2>/dev/null)" != 65735546 ] || return 0;;
    *) [ ! -e "$_pk_storage/$_pk_proof" ] || return 0;;
  esac
  printf '\npoolkeeper: the storage is not mounted at %s: expected %s there; check the mount\n' "$_pk_storage" "$_pk_proof" >&2
  _pk_failed=
  exit 211
}

_pk_prove_storage
