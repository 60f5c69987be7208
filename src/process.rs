//! Facts about this process: whether it is a forked child, where it runs, and its threads.

use std::ffi::{c_int, c_void};
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::JoinHandle;

use once_cell::race::OnceBox;

use crate::error::Doing;
use crate::{Error, Result};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that made an object. Cheaper to ask than `getpid`.
#[derive(Debug, Clone, Copy)]
pub struct Birthplace(u32);

impl Birthplace {
    /// This process.
    pub fn here() -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler only changes an atomic, which a forked child may do.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether the caller is a forked child of that process, and so has none of its threads.
    #[inline]
    pub fn is_forked(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }

    pub(crate) fn refuse_forked(self, what: &str) -> Result<()> {
        if self.is_forked() {
            return Err(Error::Unavailable(format!(
                "a forked child cannot {what}; it can only read arrays in host memory"
            )));
        }
        Ok(())
    }
}

/// A number that nobody can guess.
pub(crate) fn random_token() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())
    })
    .doing("get random bytes")?;
    Ok(u64::from_ne_bytes(bytes).max(1))
}

pub(crate) fn host_name() -> String {
    let system = rustix::system::uname();
    system.nodename().to_string_lossy().into_owned()
}

/// Equal for processes that can reach each other's local sockets: one kernel, one network namespace.
pub(crate) fn node_identity() -> Result<u64> {
    const BOOT: &str = "/proc/sys/kernel/random/boot_id";
    const NAMESPACE: &str = "/proc/thread-self/ns/net";
    let boot = std::fs::read_to_string(BOOT).doing(format_args!("read {BOOT}"))?;
    let digits = boot.chars().filter_map(|digit| digit.to_digit(16));
    let boot = digits.fold(0u128, |all, digit| all << 4 | u128::from(digit));
    let namespace = std::fs::metadata(NAMESPACE).doing(format_args!("read {NAMESPACE}"))?;
    Ok((boot >> 64) as u64 ^ boot as u64 ^ namespace.ino())
}

/// Whether a process is known to have ended, collected by its parent or not. 0 is an unknown one.
pub(crate) fn has_ended(process: i32) -> bool {
    let Some(pid) = rustix::process::Pid::from_raw(process) else {
        return false;
    };
    let is_zombie = |stat: String| {
        let state = stat.rsplit_once(") ");
        state.is_some_and(|(_, state)| state.starts_with('Z'))
    };
    rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::SRCH)
        || std::fs::read_to_string(format!("/proc/{process}/stat")).is_ok_and(is_zombie)
}

pub(crate) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = std::thread::Builder::new().name(name.to_owned());
    thread.spawn(run).doing("start a thread")
}

/// Whether this thread, when it wakes, leaves a busy core to the thread that has it. Its share of
/// the time stays the same, and so does any other policy than the default that it began with.
pub(crate) struct Patience {
    has_default_policy: bool,
    is_on: bool,
}

impl Patience {
    pub fn of_this_thread() -> Self {
        Self {
            // SAFETY: it only asks about this thread.
            has_default_policy: unsafe { libc::sched_getscheduler(0) } == libc::SCHED_OTHER,
            is_on: false,
        }
    }

    pub fn set(&mut self, is_on: bool) {
        if std::mem::replace(&mut self.is_on, is_on) != is_on && self.has_default_policy {
            let policy = if is_on {
                libc::SCHED_BATCH
            } else {
                libc::SCHED_OTHER
            };
            // SAFETY: zero is the priority of both policies. A refusal only ever affects speed.
            unsafe { libc::sched_setscheduler(0, policy, &std::mem::zeroed()) };
        }
    }
}

/// Waits for a thread that has been told to end, unless the caller is that thread.
pub(crate) fn join(thread: Option<JoinHandle<()>>) {
    if let Some(thread) = thread
        && thread.thread().id() != std::thread::current().id()
        && thread.join().is_err()
    {
        tracing::error!("a thread of nearwire panicked");
    }
}

/// Gives `hook` the status that the process exits with, before the hooks that came earlier.
pub(crate) fn at_exit(hook: impl FnOnce(i32) + Send + 'static) {
    type Hook = Box<dyn FnOnce(i32) + Send>;
    unsafe extern "C" {
        /// glibc's `atexit` that is told the exit status.
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), data: *mut c_void) -> c_int;
    }
    extern "C" fn run(status: c_int, hook: *mut c_void) {
        // SAFETY: it is the box from below, and the C library calls a handler once.
        let hook = unsafe { Box::from_raw(hook.cast::<Hook>()) };
        _ = catch_unwind(AssertUnwindSafe(|| hook(status)));
    }
    let hook: Box<Hook> = Box::new(Box::new(hook));
    // SAFETY: `run` takes its data for this type. Neither Python nor a program unloads us.
    unsafe { on_exit(run, Box::into_raw(hook).cast()) };
}

/// A value of which each forked child makes its own, so that it takes no lock that it inherited.
pub(crate) struct PerProcess<T> {
    value: T,
    birthplace: Birthplace,
    /// Always empty in the process that made `value`.
    in_child: OnceBox<Self>,
}

impl<T: Default> Default for PerProcess<T> {
    fn default() -> Self {
        Self {
            value: T::default(),
            birthplace: Birthplace::here(),
            in_child: OnceBox::new(),
        }
    }
}

impl<T: Default> PerProcess<T> {
    #[inline]
    pub fn get(&self) -> &T {
        match self.is_inherited() {
            false => &self.value,
            true => self.of_child(),
        }
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.birthplace.is_forked()
    }

    #[inline(never)]
    fn of_child(&self) -> &T {
        self.in_child.get_or_init(Box::default).get()
    }
}
