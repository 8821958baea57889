//! What the agent runs under the guard to prove that memory can spill. It gives its own guard the orders that the
//! agent would, and compares every byte after each kind of move.

use std::{
    ffi::c_int,
    fs::File,
    os::unix::fs::FileExt,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use aliquot_ledger::{
    CONTAINER_FOLDER, Direction, LEDGER_FILE, Lease, Limits, Order, Paths, ThreadReport, now,
};
use aliquot_model::Proof;
use anyhow::{Context, anyhow, bail, ensure};

use super::library::{Cuda, require};

/// Room for a context and the two blocks.
pub(crate) const CAP: u64 = 1536 << 20;

const BLOCK: u64 = 32 << 20;
const MOVE_DEADLINE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(5);

struct Trial<'a> {
    cuda: &'a Cuda,
    limits: Limits,
    ledger: File,
    /// Each block's address, and what it should hold.
    blocks: Vec<(u64, Vec<u64>)>,
}

/// An error means that nothing was learned, as on a GPU that has no room for a context.
pub(super) fn attempt(cuda: &Cuda) -> anyhow::Result<Proof> {
    let mut context = 0;
    require!(cuda, cuInit(0 => u32));
    require!(cuda, cuDevicePrimaryCtxRetain(&mut context => &mut usize, 0 => c_int));
    require!(cuda, cuCtxSetCurrent(context => usize));
    let limits =
        Limits::open_for_writing(Paths::IN_CONTAINER.limits).map_err(|errno| anyhow!("{errno:?}"))?;
    let ledger = File::open(Path::new(CONTAINER_FOLDER).join(LEDGER_FILE))?;
    let mut trial = Trial { cuda, limits, ledger, blocks: vec![] };
    trial.allocate()?;
    Ok(trial.move_out_and_back().map_or_else(|error| Proof::Failed(format!("{error:#}")), |()| Proof::Passed))
}

impl Trial<'_> {
    fn move_out_and_back(&mut self) -> anyhow::Result<()> {
        let used = self.used()?;
        let out = self.order(Order::Shrink(0), |report| report.spilled >= BLOCK).context("moving out")?;
        self.allocate().context("allocating in host memory")?;
        ensure!(self.report()?.spilled >= out + BLOCK, "a new block was not put in host memory");
        let half_a_block_more = used.saturating_sub(BLOCK / 2);
        self.order(Order::Grow(half_a_block_more), |report| report.pinned > report.spilled)
            .context("moving a part of a block back")?;
        self.order(Order::Grow(CAP), |report| report.pinned == 0).context("moving back").map(drop)
    }

    /// Waits until the guard has carried the order out, and checks the blocks. Returns how much is spilled then.
    fn order(&mut self, order: Order, is_done: impl Fn(&ThreadReport) -> bool) -> anyhow::Result<u64> {
        let lease =
            Lease { expires_at: now() + 2 * MOVE_DEADLINE, host_allowance: 8 * BLOCK, keep_waiting: false };
        self.limits.direct(lease, &[(self.report()?.tag, Direction::Move(order))]);
        let deadline = Instant::now() + MOVE_DEADLINE;
        // The report changes as soon as a move begins. A memory query blocks until the move has ended or failed, so the
        // report is read again after one.
        while !(is_done(&self.report()?) && self.used().is_ok() && is_done(&self.report()?)) {
            if Instant::now() >= deadline {
                bail!("nothing moved within {MOVE_DEADLINE:?} (obstacle: {:?})", self.report()?.obstacle);
            }
            thread::sleep(POLL);
        }
        for index in 0..self.blocks.len() {
            let (address, expected) = &self.blocks[index];
            let mut found = vec![0_u64; expected.len()];
            require!(self.cuda, cuMemcpyDtoH_v2(found.as_mut_ptr() => *mut u64, *address => u64, BLOCK => u64));
            ensure!(found == *expected, "the data had changed");
            // New data each time, so that a stale copy cannot pass.
            self.fill(index)?;
        }
        Ok(self.report()?.spilled)
    }

    fn allocate(&mut self) -> anyhow::Result<()> {
        let mut address = 0;
        require!(self.cuda, cuMemAlloc_v2(&mut address => &mut u64, BLOCK => u64));
        self.blocks.push((address, (address..).take(usize::try_from(BLOCK / 8)?).collect()));
        self.fill(self.blocks.len() - 1)
    }

    fn fill(&mut self, index: usize) -> anyhow::Result<()> {
        let (address, words) = &mut self.blocks[index];
        for word in words.iter_mut() {
            *word = word.wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_add(1);
        }
        require!(self.cuda, cuMemcpyHtoD_v2(*address => u64, words.as_ptr() => *const u64, BLOCK => u64));
        Ok(())
    }

    fn used(&self) -> anyhow::Result<u64> {
        let (mut free, mut total) = (0, 0);
        require!(self.cuda, cuMemGetInfo_v2(&mut free => &mut u64, &mut total => &mut u64));
        Ok(total.saturating_sub(free))
    }

    fn report(&self) -> anyhow::Result<ThreadReport> {
        let mut reports =
            ThreadReport::read_all(|bytes, offset| self.ledger.read_exact_at(bytes, offset).ok());
        reports.next().context("the guard found no channel of the program's")
    }
}
