//! `setup`'s `--hide`, `--guard` and `--resume`, with the real shells and systemd's own checks, and undoing them.

use crate::support::*;

#[test]
#[ignore = "needs root, mount namespaces, tcsh and fish"]
fn hide_masks_login_shells_that_have_no_mask_and_are_in_no_schedulers_job() {
    let host = Host::for_many_users(1);
    let mut shell = host.private_machine();
    shell.ask("(umask 077; gpulock setup --hide)");
    host.write("show", "env | grep '^CUDA_VISIBLE_DEVICES=' | sed 's/.*=/mask=/' >shown\n");
    let mut mask = |variables: &str, login: &str| {
        let user = "setpriv --reuid nobody --regid 65534 --clear-groups";
        shell.ask(&format!("rm -f shown; env {variables} {user} {login} <show >/dev/null 2>&1; cat shown"))
    };
    for login in ["sh -l", "bash -l", "tcsh -l", "fish -l"] {
        assert_eq!(mask("", login), "mask=use-gpulock", "{login}");
        assert_eq!(mask("CUDA_VISIBLE_DEVICES=1", login), "mask=1", "{login}");
        assert_eq!(mask("CUDA_VISIBLE_DEVICES=", login), "mask=", "{login}");
        for job in ["SLURM_JOB_ID=7", "PBS_JOBID=7", "_CONDOR_JOB_AD=ad"] {
            assert_eq!(mask(job, login), "", "{job} {login}");
        }
        assert_eq!(mask("", login.trim_end_matches(" -l")), "", "only a login is masked: {login}");
    }
}

#[test]
#[ignore = "needs root, mount namespaces and systemd"]
fn the_guards_timer_is_valid_enabled_and_only_warns() {
    let host = Host::for_many_users(1);
    let mut shell = host.private_machine();
    shell.ask("mkdir -m 755 '/run/a 100%'; cp bin/gpulock '/run/a 100%'; '/run/a 100%/gpulock' setup --guard");
    assert_eq!(shell.ask("systemd-analyze verify /etc/systemd/system/gpulock-guard.*"), "");
    assert_eq!(shell.ask("systemctl is-enabled gpulock-guard.timer"), "enabled");
    assert_eq!(
        shell.ask("grep ^Exec /etc/systemd/system/gpulock-guard.service"),
        r#"ExecStart="/run/a 100%%/gpulock" guard"#
    );
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn a_service_is_refused_for_a_program_that_a_user_could_replace() {
    let host = Host::for_many_users(1);
    let mut shell = host.private_machine();
    shell.ask("chown 61001 bin");
    for option in ["--guard", "--resume"] {
        let refusal = shell.expect(125, &format!("gpulock setup {option}"));
        assert_mentions(&refusal, &["another user can change", "sudo install", option]);
    }
    assert_eq!(shell.ask("find layers/etc -name 'gpulock*'"), "");
}

#[test]
#[ignore = "needs root, mount namespaces and systemd"]
fn print_changes_nothing_and_purging_the_package_undoes_setup() {
    let host = Host::for_many_users(1);
    let mut shell = host.private_machine();
    let made = "find layers/etc /var/lib -name 'gpulock*'";
    assert_mentions(
        &shell.ask("gpulock setup --print --hide --guard --resume"),
        &["profile.d", "use-gpulock", ".timer"],
    );
    assert_eq!(shell.ask(made), "");
    shell.ask("gpulock setup --hide --guard --resume");
    assert_eq!(shell.ask(made).lines().count(), 11);
    host.write("postrm", include_str!("../../src/deb/postrm"));
    shell.ask("sh postrm purge");
    assert_eq!(shell.ask(made), "");
}
