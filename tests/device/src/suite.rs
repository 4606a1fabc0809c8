//! Collects the cases as trials, for `libtest-mimic` to run.

use std::sync::Arc;

use farput::{Builder, HeapKind, Job, RingFormat};
use libtest_mimic::{Completion, Trial};

use crate::form::{Form, Rig};
use crate::{Case, Outcome, calls, cases, offload, teams};

pub struct Suite {
    /// How the kernels run, or why the cases that are added now are skipped.
    form: Result<Arc<Form>, String>,
    pub format: RingFormat,
    pub trials: Vec<Trial>,
}

impl Suite {
    pub fn new(form: Result<Form, String>, format: RingFormat) -> Self {
        Self { form: form.map(Arc::new), format, trials: Vec::new() }
    }

    /// How the kernels run, unless they cannot run on this machine.
    pub fn form(&self) -> Option<&Form> {
        self.form.as_deref().ok()
    }

    pub fn is_on_cpu(&self) -> bool {
        self.form().is_some_and(|form| !form.is_gpu())
    }

    pub fn is_on_gpu(&self) -> bool {
        self.form().is_some_and(Form::is_gpu)
    }

    /// The cases that run in every configuration. A proxy runs no collectives on a device heap.
    pub fn common_cases(&self, heap: HeapKind) -> Vec<(&'static str, Case)> {
        let collectives = self.format == RingFormat::ReverseOffload && heap == HeapKind::Host;
        let offloaded = if collectives { offload::CASES } else { &[] };
        [cases::CASES, calls::CASES, teams::CASES, offloaded].concat()
    }

    /// Adds a case that does its own set-up.
    pub fn add(&mut self, name: &str, run: impl FnOnce(&Form) -> Outcome + Send + 'static) {
        let (form, case) = (self.form.clone(), name.to_owned());
        // The harness prints failures only at its end, which a run that is killed never reaches.
        let print = move |error: &_| eprintln!("\n{case}: {error}");
        self.trials.push(Trial::ignorable_test(name, move || match form {
            Ok(form) => Ok(run(&form).inspect_err(print).map(|()| Completion::Completed)?),
            Err(reason) => Ok(Completion::ignored_with(reason)),
        }));
    }

    /// Adds a case that starts its own job from `builder`.
    pub fn with_builder(
        &mut self,
        name: &str,
        builder: &Builder,
        run: impl FnOnce(&Builder, &Form) -> Outcome + Send + 'static,
    ) {
        let builder = builder.clone();
        self.add(name, move |form| run(&builder, form));
    }

    /// Adds a case that every PE runs, in a new job of `pes` threads.
    pub fn on_threads(
        &mut self,
        name: &str,
        builder: &Builder,
        pes: usize,
        case: impl Fn(&Rig<'_>) -> Outcome + Send + Sync + 'static,
    ) {
        self.with_builder(name, builder, move |builder, form| {
            builder.spawn(pes, |job| together(job, form, &case)).map(drop)
        });
    }

    /// If `is_skipped`, the cases that `add` adds are reported as skipped for this `reason`.
    pub fn skip_if(&mut self, is_skipped: bool, reason: &str, add: impl FnOnce(&mut Self)) {
        let form = self.form.clone();
        if is_skipped {
            self.form = Err(reason.into());
        }
        add(self);
        self.form = form;
    }

    /// The cases that `add` adds are skipped on CPU threads.
    pub fn gpu_only(&mut self, add: impl FnOnce(&mut Self)) {
        self.skip_if(self.is_on_cpu(), "it needs a GPU", add);
    }
}

/// Runs `case` between two barriers, so that no PE frees memory that another's kernel still uses.
pub fn together(job: &Job, form: &Form, case: impl Fn(&Rig<'_>) -> Outcome) -> Outcome {
    let rig = Rig::new(job, form)?;
    job.context().barrier_all()?;
    case(&rig)?;
    Ok(job.context().barrier_all()?)
}
