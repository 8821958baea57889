//! What the agent tells a running guard through its limits file, apart from the grant. None of it is in `grant.json`.

use aliquot_ledger::now;
use aliquot_model::{Directions, GrantId};

use super::grants::Store;
use crate::lock;

impl Store {
    /// Tells a container's guard to stop waiting for its reclaim request.
    pub fn decline(&self, id: &GrantId, number: u64) -> anyhow::Result<()> {
        let limits = self.folder(id)?.open_limits()?;
        // The container may have restarted since. The number would then decline its successor's first requests.
        if number <= self.ledgers.get(id).map_or(0, |ledger| ledger.notices().claims) {
            limits.decline(number);
        }
        Ok(())
    }

    /// Workers may overtake each other, so the directions that expire last are the ones that stay.
    pub fn direct(&self, id: &GrantId, Directions { lease, list }: &Directions) -> anyhow::Result<()> {
        let limits = self.folder(id)?.open_limits()?;
        let _one_writer = lock(&self.directing);
        if limits.lease(now()).is_none_or(|current| current.expires_at <= lease.expires_at) {
            limits.direct(*lease, list);
        }
        Ok(())
    }
}
