//! One question to many PEs at once, some of which may be stopped.

use std::time::{Duration, Instant};

use crate::request::{Request, Requests, Topic};

/// How many PEs are asked at a time, each through a descriptor of its own.
const AT_ONCE: usize = 32;

/// A PE of this machine that has been silent for this long is looked up in `/proc`.
const SUSPICION: Duration = Duration::from_millis(50);

/// What has come of asking one PE.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    /// What it said.
    Answer(Vec<u8>),
    /// A signal or a debugger has stopped it.
    Stopped {
        /// Its process, on its own machine.
        process: u32,
    },
}

impl Requests {
    /// From now on, answers each survey with what `handler` makes of its question, which must be
    /// less than 64 KiB. The handler runs on the thread that listens for news of peers.
    pub fn serve_surveys(
        &self,
        handler: impl Fn(&[u8]) -> Option<Vec<u8>> + Send + Sync + 'static,
    ) {
        self.serve_topic(Topic::Survey, move |_, question| handler(question));
    }

    /// Puts `question` to each of `pes`, and gives the replies with their PEs. A PE is given up
    /// once it has taken longer than `patience`, or `is_wanted` is false for it.
    pub fn survey(
        &self,
        pes: impl Iterator<Item = usize>,
        question: &[u8],
        patience: Duration,
        is_wanted: impl Fn(usize) -> bool,
    ) -> Vec<(usize, Reply)> {
        let pes: Vec<usize> = pes.collect();
        let questions = pes.iter().map(|&pe| (pe, pe, question.into()));
        let mut replies = self.ask_all(Topic::Survey, questions, patience, &is_wanted);

        // Only a PE of its own machine can see that a silent one is stopped.
        let roster = &self.directory.roster;
        let (mut has_replied, mut witnesses) =
            (vec![false; roster.pes.len()], vec![None; roster.groups.len()]);
        for (pe, reply) in &replies {
            has_replied[*pe] = true;
            if matches!(reply, Reply::Answer(_)) {
                witnesses[roster.group_number(*pe)] = Some(*pe);
            }
        }
        let silent = pes.into_iter().filter(|&pe| !has_replied[pe]);
        let questions = silent.filter_map(|pe| {
            Some((pe, witnesses[roster.group_number(pe)]?, pe.to_le_bytes().into()))
        });
        for (pe, reply) in self.ask_all(Topic::IsStopped, questions, patience, &is_wanted) {
            if let Reply::Answer(bytes) = reply
                && let Ok(process) = bytes.try_into().map(u32::from_le_bytes)
            {
                replies.push((pe, Reply::Stopped { process }));
            }
        }
        replies
    }

    /// Each question has the PE that it is about, the PE to ask, and its bytes.
    fn ask_all(
        &self,
        topic: Topic,
        questions: impl Iterator<Item = (usize, usize, Vec<u8>)>,
        patience: Duration,
        is_wanted: &dyn Fn(usize) -> bool,
    ) -> Vec<(usize, Reply)> {
        let mut questions = questions.filter(|&(about, ..)| is_wanted(about)).fuse();
        let (mut open, mut replies) =
            (Vec::<(usize, Request, Instant, Duration)>::new(), Vec::new());
        loop {
            let start = |(about, to, bytes): (_, _, Vec<u8>)| {
                (about, self.send_on(topic, to, &bytes), Instant::now(), SUSPICION)
            };
            open.extend(questions.by_ref().take(AT_ONCE - open.len()).map(start));
            if open.is_empty() {
                return replies;
            }
            open.retain_mut(|(about, request, since, next_look)| {
                let reply = match request.poll() {
                    Ok(Some(bytes)) => Some(Reply::Answer(bytes)),
                    Ok(None) if since.elapsed() >= *next_look => {
                        *next_look *= 2;
                        self.directory
                            .stopped_process(*about)
                            .map(|process| Reply::Stopped { process })
                    }
                    Ok(None) => None,
                    Err(_) => return false,
                };
                let goes_on = reply.is_none() && since.elapsed() < patience && is_wanted(*about);
                replies.extend(reply.map(|reply| (*about, reply)));
                goes_on
            });
            if !open.is_empty() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
