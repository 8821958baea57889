//! Shell completion, for the program by its own name and as a kubectl plugin.

use std::path::Path;

use clap::CommandFactory;

use crate::{Arguments, screen::print};

/// kubectl completes a plugin's arguments by running a program of this name, which can be a link to this one.
const KUBECTLS_NAME: &str = "kubectl_complete-aliquot";
const NO_FILE_NAMES: &str = ":4";

pub(crate) fn print_script(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = vec![];
    clap_complete::generate(shell, &mut Arguments::command(), "kubectl-aliquot", &mut script);
    print(&String::from_utf8(script)?)
}

pub(crate) fn is_asked_by_kubectl() -> bool {
    std::env::args_os()
        .next()
        .is_some_and(|program| Path::new(&program).file_stem().is_some_and(|name| name == KUBECTLS_NAME))
}

pub(crate) fn answer_kubectl() -> anyhow::Result<bool> {
    let mut words: Vec<_> = std::env::args().skip(1).collect();
    let (partial, mut root) = (words.pop().unwrap_or_default(), Arguments::command());
    root.build();
    let command = words.iter().find_map(|word| root.find_subcommand(word)).unwrap_or(&root);
    let flags = command.get_arguments().filter_map(|flag| Some(format!("--{}", flag.get_long()?)));
    let subcommands = command.get_subcommands().map(|subcommand| subcommand.get_name().to_owned());
    let candidates: Vec<_> = if partial.starts_with('-') { flags.collect() } else { subcommands.collect() };
    let matching = candidates.into_iter().filter(|candidate| candidate.starts_with(&partial));
    print(&matching.chain([NO_FILE_NAMES.into()]).collect::<Vec<_>>().join("\n")).map(|()| true)
}
