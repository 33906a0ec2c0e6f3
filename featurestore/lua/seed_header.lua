-- A seed's format, the version of its timelines and the time of its oldest event; or nothing, if it is not a seed.
local SEED_HEADER = 20
local function seed_header(seed)
  if #seed >= SEED_HEADER and seed:sub(1, 2) == 'LR' then return struct.unpack('<Bxi8i8', seed, 3) end
end
