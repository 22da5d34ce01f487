# Bash completion for lockstep. It reads the command's own help, so it knows every option.
_lockstep() {
  local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]} choices=
  if ((COMP_CWORD == 1)); then
    choices="$("$1" --help | sed -n 's/^  \([a-z][a-z-]*\) .*/\1/p') --help --version"
  else
    local help
    help=$("$1" "${COMP_WORDS[1]}" --help 2>/dev/null)
    if [[ $word == -* ]]; then
      choices=$(sed -n 's/^  \(-., \)\?\(--[a-z0-9-]*\).*/\2/p' <<<"$help")
    else
      choices=$(awk -v option="$before" '$1 == option && gsub(/\|/, " ", $2) { print $2 }' <<<"$help")
    fi
  fi
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}
complete -o default -F _lockstep lockstep
