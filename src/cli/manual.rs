//! `vpmu completions` and `vpmu man`, both made from the definitions of the options.

use anyhow::Result;
use clap::{Args, Command};
use clap_complete::Shell;
use clap_mangen::Man;

/// What the options do not tell, in roff.
const ENDING: &str = r#".SH "EXIT STATUS"
That of the command in the guest, or:
.TP
1
\fBtest\fR had a failure, or \fBstat\fR a count past its limit.
.TP
123
The guest's kernel oopsed or panicked, or \fB\-\-strict\fR objects.
.TP
124
\fB\-\-timeout\fR ran out.
.TP
125
\fBvpmu\fR could not do the job.
.SH ENVIRONMENT
.TP
.B VPMU_CACHE_DIR
The cache, in place of \fI$XDG_CACHE_HOME/vpmu\fR or \fI~/.cache/vpmu\fR.
.TP
.B VPMU_MIRROR
A Debian mirror, over plain HTTP.
.TP
.B VPMU_KEYRING
A binary OpenPGP keyring to trust in place of Debian's archive keys.
.SH EXAMPLES
.nf
vpmu stat \-\-root host \-\- ./app
vpmu record \-\-root host \-o app.svg \-\- ./app
vpmu run \-\-pmu s390\-z15 \-\- perf stat ls
.fi
.SH "SEE ALSO"
.BR perf (1)
"#;

/// `vpmu completions`.
#[derive(Args)]
pub struct Completions {
    /// The shell.
    shell: Shell,
}

impl Completions {
    /// The script for `vpmu`.
    pub fn text(&self, vpmu: Command) -> Result<String> {
        // The generator would offer the hidden commands too.
        let shown = vpmu.get_subcommands().filter(|it| !it.is_hide_set());
        let mut vpmu = Command::new("vpmu")
            .version(env!("CARGO_PKG_VERSION"))
            .subcommands(shown.cloned());
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut vpmu, "vpmu", &mut script);
        Ok(String::from_utf8(script)?)
    }
}

/// One page for `vpmu` and all its commands. The options of `run` stand under it alone.
pub fn page(vpmu: Command) -> Result<String> {
    let mut page = Vec::new();
    let top = Man::new(vpmu.clone());
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    let mut page =
        String::from_utf8(page)? + ".SH SYNOPSIS\n\\fBvpmu\\fR \\fICOMMAND\\fR [\\fIOPTIONS\\fR]\n";

    let run = vpmu.find_subcommand("run").cloned().unwrap_or_default();
    for command in vpmu.get_subcommands().filter(|it| !it.is_hide_set()) {
        let name = command.get_name();
        let is_runs = |id: &clap::Id| run.get_arguments().any(|it| it.get_id() == id);
        let takes_runs = name != "run" && command.get_arguments().any(|it| it.get_id() == "kernel");
        let own = command.clone().disable_help_flag(true).mut_args(|option| {
            let is_repeat = takes_runs && !option.is_positional() && is_runs(option.get_id());
            let hide = option.is_hide_set() || is_repeat;
            option.hide(hide).help_heading(None)
        });
        let (man, mut body) = (Man::new(own), Vec::new());
        man.render_description_section(&mut body)?;
        if takes_runs {
            body.extend(b".PP\nIt also takes the options of \\fBrun\\fR.\n");
        }
        man.render_options_section(&mut body)?;
        page += &format!(".SH \"vpmu {name}\"\n");
        let body = String::from_utf8(body)?;
        page.extend(
            body.split_inclusive('\n')
                .filter(|it| !it.starts_with(".SH")),
        );
    }
    Ok(page + ENDING)
}
