//! The operations of one decoding step: each row's last token goes through the blocks, its keys and values into the
//! cache, and its next token is drawn. They compute what `block.rs` does, in buffers that stay in place.

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_kernels::{CacheQkv, Op, Qkv, Rotation};

use crate::arch::builder::Training;
use crate::arch::config::Config;
use crate::layers::attention::{Attention, Projection};
use crate::layers::block::{FeedForward, Mixer};
use crate::layers::linear::{Adapter, Linear};
use crate::layers::mlp::Mlp;
use crate::layers::norm::Normalizer;
use crate::model::Model;

/// Flat, with room for the most rows. A step of fewer uses the start of each.
pub struct Buffers {
    /// The residual stream: a block's input, and its middle.
    stream: [Tensor; 2],
    normed: Tensor,
    /// The queries, keys and values; and later the gate and `up`.
    projected: Tensor,
    /// The rotated queries; and later the activations.
    operand: Tensor,
    attended: Tensor,
    low_rank: Tensor,
    angles: [Tensor; 2],
    logits: Tensor,
}

/// Of each row of `projected` and of `operand`.
fn shared_widths(Config { heads, intermediate, .. }: &Config) -> [usize; 2] {
    [heads.widths().iter().sum::<usize>().max(2 * intermediate), heads.query_width().max(*intermediate)]
}

impl Buffers {
    pub fn new(model: &Model, rows: usize) -> Result<Self> {
        let Config { hidden, heads, vocabulary, .. } = model.config;
        let zeros = |width: usize, dtype| Tensor::zeros(rows * width, dtype, model.kernels().device());
        let narrow = |width: usize| zeros(width, model.kernels().precision());
        let [projected, operand] = shared_widths(&model.config).map(narrow);
        Ok(Self {
            stream: [narrow(hidden)?, narrow(hidden)?],
            normed: narrow(hidden)?,
            projected: projected?,
            operand: operand?,
            attended: narrow(heads.query_width())?,
            low_rank: narrow(if let Training::Lora(lora) = &model.training { lora.rank } else { 1 })?,
            angles: [zeros(heads.size, DType::F32)?, zeros(heads.size, DType::F32)?],
            logits: zeros(vocabulary, DType::F32)?,
        })
    }

    /// In a precision of so many bytes.
    pub fn bytes_per_row(config: &Config, precision: usize) -> usize {
        let narrow = 3 * config.hidden + shared_widths(config).iter().sum::<usize>() + config.heads.query_width();
        narrow * precision + (2 * config.heads.size + config.vocabulary) * size_of::<f32>()
    }
}

pub struct Step<'a> {
    pub model: &'a Model,
    pub buffers: &'a Buffers,
    pub rows: usize,
    /// Runs or keeps each operation. Its weights are whole at that time.
    pub emit: &'a mut dyn FnMut(Op) -> Result<()>,
}

impl Step<'_> {
    pub fn emit_all(&mut self) -> Result<()> {
        let (model, buffers) = (self.model, self.buffers);
        let (Config { hidden, heads, vocabulary, .. }, decoder) = (&model.config, &model.decoder);
        let [x, middle] = [self.view(&buffers.stream[0], 0, *hidden)?, self.view(&buffers.stream[1], 0, *hidden)?];
        let positions = decoder.embedding.positions.map(|table| model.params.tensor(table));
        (self.emit)(Op::Embed { x: x.clone(), table: model.params.tensor(decoder.embedding.tokens), positions })?;
        let mut rotation = None;
        if let Some(frequencies) = model.frequencies.clone() {
            let [cos, sin] = buffers.angles.each_ref().map(|angles| self.view(angles, 0, heads.size / 2));
            (self.emit)(Op::Rotation {
                rotation: rotation.insert(Rotation { cos: cos?, sin: sin? }).clone(),
                frequencies,
            })?;
        }

        // Each norm adds the residual of the product before it.
        model.params.walk(None, |layer| {
            let block = &decoder.blocks[layer];
            let (Mixer::Attention(attention), FeedForward::Dense(mlp)) = (&block.mixer, &block.feed_forward);
            let normed = self.norm(&block.mixer_norm, &x, (layer > 0).then_some(&middle))?;
            let attended = self.attention(attention, layer, &normed, rotation.clone())?;
            self.linear(&attention.output, &attended, &middle)?;
            let normed = self.norm(&block.feed_forward_norm, &middle, Some(&x))?;
            let activated = self.expand(mlp, &normed)?;
            self.linear(&mlp.down, &activated, &x)
        })?;
        let (features, logits) =
            (self.norm(&decoder.norm, &x, Some(&middle))?, self.view(&buffers.logits, 0, *vocabulary)?);
        self.linear(&decoder.head, &features, &logits)?;
        (self.emit)(Op::Sample { logits })
    }

    /// `[rows, width]`, after so many columns' worth of others.
    fn view(&self, buffer: &Tensor, after: usize, width: usize) -> Result<Tensor> {
        Ok(buffer.narrow(0, self.rows * after, self.rows * width)?.reshape((self.rows, width))?)
    }

    fn norm(&mut self, norm: &Normalizer, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let (out, norm) = (self.view(&self.buffers.normed, 0, x.dim(1)?)?, norm.weights(self.model.runtime()));
        (self.emit)(Op::Norm { out: out.clone(), x: x.clone(), residual: residual.cloned(), norm }).map(|()| out)
    }

    /// As [`Linear::forward`].
    fn linear(&mut self, linear: &Linear, x: &Tensor, y: &Tensor) -> Result<()> {
        let model = self.model;
        (self.emit)(Op::Matmul { c: y.clone(), a: x.clone(), b: linear.matrix(model.runtime())?.t()? })?;
        if let Some(bias) = linear.bias {
            (self.emit)(Op::Add { x: y.clone(), bias: model.params.tensor(bias) })?;
        }
        if let Some(Adapter { a, b, scale }) = linear.adapter {
            let low = self.view(&self.buffers.low_rank, 0, model.params.tensor(a).dim(0)?)?;
            (self.emit)(Op::Matmul { c: low.clone(), a: x.clone(), b: model.params.tensor(a).t()? })?;
            (self.emit)(Op::MatmulAdd { c: y.clone(), scale, a: low, b: model.params.tensor(b).t()? })?;
        }
        Ok(())
    }

    /// The results of layers with one input: from one product, if their weights lie together.
    fn project<const N: usize>(&mut self, linears: &[Linear], x: &Tensor, widths: [usize; N]) -> Result<[Tensor; N]> {
        let whole = self.view(&self.buffers.projected, 0, widths.iter().sum())?;
        let is_joint = match (linears, self.model.params.joint(linears[0].weight)) {
            ([only], _) => self.linear(only, x, &whole).map(|()| true)?,
            (_, Some(weight)) => {
                (self.emit)(Op::Matmul { c: whole.clone(), a: x.clone(), b: weight.t()? }).map(|()| true)?
            }
            _ => false,
        };
        let mut results = widths.map(|_| whole.clone());
        for (at, result) in results.iter_mut().enumerate() {
            let after = widths[..at].iter().sum();
            if is_joint {
                *result = whole.narrow(1, after, widths[at])?;
            } else {
                *result = self.view(&self.buffers.projected, after, widths[at])?;
                self.linear(&linears[at], x, result)?;
            }
        }
        Ok(results)
    }

    fn attention(
        &mut self,
        attention: &Attention,
        layer: usize,
        x: &Tensor,
        rotation: Option<Rotation>,
    ) -> Result<Tensor> {
        let (model, heads, mut biases) = (self.model, self.model.config.heads, [None, None, None]);
        let mut projection = attention.projection.clone();
        if let Projection::Separate(linears) = &mut projection {
            // The cache's kernel adds a bias, unless an adapter's product must come after that.
            biases = linears.each_mut().map(|linear| linear.bias.take_if(|_| linear.adapter.is_none()));
        }
        let [query, key, value] = self.project(projection.linears(), x, heads.widths())?;
        let write = CacheQkv {
            query: self.view(&self.buffers.operand, 0, heads.query_width())?,
            layer,
            projected: Qkv { query, key, value },
            biases: biases.map(|bias| bias.map(|bias| model.params.tensor(bias))),
            head_norms: attention
                .head_norms
                .as_ref()
                .map(|norms| norms.each_ref().map(|norm| norm.weights(model.runtime()))),
            rotation,
        };
        let (query, out) = (write.query.clone(), self.view(&self.buffers.attended, 0, heads.query_width())?);
        (self.emit)(Op::CacheQkv(write.into()))?;
        (self.emit)(Op::AttendPaged { out: out.clone(), query, layer }).map(|()| out)
    }

    fn expand(&mut self, mlp: &Mlp, x: &Tensor) -> Result<Tensor> {
        let (intermediate, activation) = (self.model.config.intermediate, mlp.activation);
        let (x, up) = match &mlp.up {
            Some(up) => {
                self.project(&[mlp.gate.clone(), up.clone()], x, [intermediate; 2]).map(|[x, up]| (x, Some(up)))?
            }
            None => self.project(std::slice::from_ref(&mlp.gate), x, [intermediate]).map(|[x]| (x, None))?,
        };
        let out = self.view(&self.buffers.operand, 0, intermediate)?;
        (self.emit)(Op::Activate { activation, out: out.clone(), x, up }).map(|()| out)
    }
}
